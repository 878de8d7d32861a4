# Everything is installed into .venv, unless PYTHON names an interpreter that has its own torch.

ifdef PYTHON
READY = use-given-python
else
PYTHON = .venv/bin/python
READY = .venv/installed
endif

# Bytecode is written as modules are imported: most that are installed never are, and the tests
# start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE
VENV_INSTALL = .venv/bin/python -m pip install -q --no-compile

C_FILES = $(wildcard csrc/*/*.[ch] csrc/*/*.cpp tests/*/*.[ch] benchmarks/*.c*)
OFFLINE_INSTALL = $(PYTHON) -m pip install -q --no-index --no-build-isolation --no-deps -e .

.PHONY: demo test test-browser test-long lint gpu-check wheel-check install-check versions use-given-python

demo: $(READY)
	$(PYTHON) examples/transformer.py

test: $(READY)
	$(PYTHON) -m pytest -m "not (gpu or browser or long)" $(ARGS)

test-browser: $(READY)
	$(PYTHON) -m pytest -m browser tests/browser $(ARGS)

test-long: $(READY)
	$(PYTHON) -m pytest -m "long and not gpu" $(ARGS)

# In an environment that has all it needs already: nothing is downloaded.
gpu-check:
	$(OFFLINE_INSTALL)
	$(PYTHON) -X faulthandler -m pytest -m gpu --require-gpu $(ARGS)

lint: $(READY)
	.ci/lint $(PYTHON) $(C_FILES)

wheel-check: $(READY)
	.ci/wheel-check $(PYTHON)

# These two make environments of their own.
install-check:
	.ci/install-check

versions:
	.ci/versions -- $(ARGS)

define INSTALL_ALL
python3 -m venv .venv
$(VENV_INSTALL) --upgrade 'setuptools>=77' torch==2.13.0
$(VENV_INSTALL) -e '.[test,browser,lint]'
endef

# An install builds the extension too.
.venv/installed: pyproject.toml setup.py $(wildcard csrc/*/*)
	$(if $(filter pyproject.toml,$?),$(INSTALL_ALL),.venv/bin/python setup.py -q build_ext --inplace)
	touch $@

# pip goes to the network only if the interpreter lacks a header or a package.
use-given-python:
	{ $(PYTHON) -c 'import msgspec, numpy, pytest, rich, yaml' && $(OFFLINE_INSTALL); } 2>/dev/null \
		|| $(PYTHON) -m pip install -q -e '.[test]'
