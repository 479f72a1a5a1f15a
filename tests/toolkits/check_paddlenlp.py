"""PaddleNLP's own Trainer drives, resumes and saves a sparse model."""

from typing import ClassVar

import pytest
from language_models import TrainerTests
from toolkit_helpers import STRICT

pytestmark = STRICT


@pytest.fixture(params=[False, True], ids=["pdparams", "unified"])
def fmt(request):
    return {"unified_checkpoint": request.param}


class TestPaddleNLP(TrainerTests):
    toolkit = "paddlenlp"
    model_settings: ClassVar = {}
    trainer_settings: ClassVar = {}
