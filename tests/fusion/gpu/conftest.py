import gc
from contextlib import ExitStack

import pytest

from tools.gpu_emulator.fake_cuda import FakeCuda, install


@pytest.fixture
def driver():
    """Makes a fake driver, and puts it in the place of libcuda."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(install(FakeCuda(**settings)))
        gc.collect()  # a card that stayed open would serve the next test
