import gc
import importlib

import pytest
import torch
from hypothesis import HealthCheck, settings

import funcgrad  # noqa: F401  (without a required package, the run must fail and not skip)

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)

# torch 2.16 keeps TorchScript's compiler but no longer exports it. The tests of scripted code need it, and so does
# importing torch_geometric.
torch.jit.script = torch.jit._script.script

# The search for doctests would import it, and a process that has the stand-in can run no backward pass on CUDA.
collect_ignore = ["standin"]


def pytest_addoption(parser):
    parser.addoption("--device", help='where the tests in tests/devices run, such as "cuda" or "standin"')
    parser.addoption("--skip-missing", action="store_true", help="skip the tests that need a package that is absent")


def pytest_configure(config):
    name = config.getoption("device")
    if name == "standin":
        importlib.import_module("tests.standin")
    elif name is not None and not torch.get_device_module(name).is_available():
        raise pytest.UsageError(f"--device {name}: torch {torch.__version__} finds no such device here.")


def pytest_report_header(config):
    return f"torch {torch.__version__}, device {config.getoption('device') or 'cpu'}"


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that take an `accelerator` unless one of a kind that they can use was chosen."""
    name = config.getoption("device")

    def can_run(item):
        if "accelerator" not in getattr(item, "fixturenames", ()):
            return True
        only_on = item.get_closest_marker("only_on")
        return name is not None and (only_on is None or torch.device(name).type in only_on.args)

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def pytest_collection_finish(session):
    # The imported libraries hold millions of objects, which every full collection would otherwise visit.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure(config):
    # Triton reports each of its objects that is not freed at exit.
    gc.unfreeze()


def _absent_package(error, config):
    """The package whose absence caused this error, if `--skip-missing` excuses that."""
    while error is not None and config.getoption("skip_missing"):
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            return error.name
        error = error.__cause__
    return None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (package := _absent_package(report.call.excinfo.value, collector.config)):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ImportError as error:
        if package := _absent_package(error, item.config):
            pytest.skip(f"needs {package}")
        raise


@pytest.fixture
def accelerator(request):
    """The device that `--device` names."""
    return torch.device(request.config.getoption("device"))


@pytest.fixture(autouse=True)
def seeded_float64(request):
    """Derivatives are compared in float64, unless a test is marked `float32`."""
    torch.set_default_dtype(torch.float32 if request.node.get_closest_marker("float32") else torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
