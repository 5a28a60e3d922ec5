# Building, checking and measuring the Python package. The Makefile includes this.

PYTHON ?= python3
VENV := $(BUILD)/venv
in_venv := env -u MAKEFLAGS -u MFLAGS PATH="$(abspath $(VENV))/bin:$$PATH" PYTHONDONTWRITEBYTECODE=1
pip := $(in_venv) pip --quiet --disable-pip-version-check

.PHONY: wheel lint-python test-python test-python-install bench-kv-cache python-dev python-release

$(VENV)/ready: python/requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(pip) install --requirement $<
	@touch $@

wheel: $(VENV)/ready
	@$(if $(with_verbs),scripts/check-verbs-tools "make wheel VERBS=no")
	rm -rf $(BUILD)/wheels
	$(in_venv) maturin build --release $(features) --out $(BUILD)/wheels

python-release: wheel
	$(pip) install --force-reinstall $(BUILD)/wheels/*.whl

# This is the profile of the Rust tests, so it finds most of its dependencies built.
python-dev: $(VENV)/ready
	$(pip) install --force-reinstall --no-build-isolation --config-settings verbs=$(VERBS) \
	  --config-settings build-args=--profile=dev .

lint-python: $(VENV)/ready
	$(in_venv) ruff format --check
	$(in_venv) ruff check
	$(in_venv) mypy

test-python: python-dev $(STAGED)
	$(in_venv) stubtest --mypy-config-file pyproject.toml photon_rdma
	$(in_venv) PYTEST_PHOTON_RUN=$(BUILD)/bin/photon-run pytest --quiet $(PYTEST_FLAGS)

test-python-install: wheel
	PYTHON="$(PYTHON)" VERBS=$(VERBS) python/tests/install.sh $(BUILD)/wheels/*.whl

bench-kv-cache: python-release
	$(in_venv) python benches/kv_fetch.py
