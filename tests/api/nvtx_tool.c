/* Takes NVTX's calls as Nsight does, and prints them. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(const char *name) { return fprintf(stderr, "<%s>", name); }
static int pop(void) { return fprintf(stderr, "</>"); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) { // NOLINT(misc-use-internal-linkage)
    const NvtxExportTableCallbacks *callbacks = get(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table = NULL;
    unsigned size = 0;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) {
        return 0;
    }
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
