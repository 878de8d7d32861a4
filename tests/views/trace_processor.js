// Runs the WebAssembly build of Perfetto's trace processor, which is made for a browser's worker.
// Usage: node trace_processor.js FOLDER < requests > replies
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], name));
const worker = vm.createContext({
  console: { log: console.error, warn: console.error, error: console.error },
  location: { href: "" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    open(method, name) {
      this.response = read(name);
    }
    send() {}
  },
  Uint8Array,
  TextDecoder,
  crypto: require("crypto").webcrypto,
  performance,
  setTimeout,
});
vm.runInContext("var self = globalThis", worker);
vm.runInContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
setTimeout(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
