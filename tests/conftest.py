import gc
import os
import subprocess
import sys
import tempfile

import jax
import psutil
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # as the command does


def quicker_compiling():
    """Compiling takes most of the time here."""
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_use_fusion_emitters=false"]
    trial = [sys.executable, "-c", "import jax; jax.devices('cpu')"]  # an unknown flag aborts
    known = subprocess.run(trial, env=os.environ | {"XLA_FLAGS": flags[1]}, capture_output=True)
    return flags if known.returncode == 0 else flags[:1]


def pytest_configure(config):
    """One new compilation cache for the workers and for the commands that they run."""
    if not hasattr(config, "workerinput"):
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *quicker_compiling()])
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = cache.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        jax.config.update("jax_compilation_cache_dir", cache.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _room_for_more_programs():
    """Each compiled kernel maps memory. XLA crashes at Linux's limit of 65,530 mappings."""
    if psutil.LINUX and len(psutil.Process().memory_maps(grouped=False)) > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _own_folder_and_no_screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True, scope="session")
def _no_wait_for_the_disk():
    """Flushing takes a tenth of a tiny run. The commands that tests start still do it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    folders = dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in (variables | folders).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture
def compilations():
    """The list of programs compiled during the test."""
    names = []

    def record(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
