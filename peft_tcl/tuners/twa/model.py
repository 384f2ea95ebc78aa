from __future__ import annotations

from transformers import PreTrainedModel

from ...bank.base_model import BaseModelInfo
from ...bank.config import BankConfig
from ..blocks import find_targets, linear_shapes
from ..layer import BankLayer
from ..model import BankModel
from .config import TWAConfig
from .layer import TWALayer
from .lora import LoraLayer, LoraTasks
from .stock import is_forbidden
from .weights import TWABank


class TWAModel(BankModel):
    """The tuner that `get_peft_model(model, TWAConfig(...))` builds."""

    prefix = "twa_"
    tuner_layer_cls = TWALayer
    bank_cls = TWABank

    @classmethod
    def build_layers(cls, config: BankConfig, base: BaseModelInfo, adapter_name: str) -> list[BankLayer]:
        if not isinstance(config, TWAConfig) or config.adapter_type != "lora":
            return super().build_layers(config, base, adapter_name)
        bank = LoraTasks(config, base)
        return [LoraLayer(bank, index, adapter_name) for index in range(len(base.blocks))]

    def inject_adapter(self, model: PreTrainedModel, adapter_name: str, *args: object, **kwargs: object) -> None:
        config = self.peft_config[adapter_name]
        if len(self.peft_config) == 1 and config.adapter_type == "lora":  # a second adapter is refused below
            if config.target_modules == "all-linear" and not config.target_shapes:  # A saved bank keeps its modules.
                names = find_targets(model, config)
                allowed = [name for name in names if not is_forbidden(model.config.model_type, name)]
                if allowed != names:
                    config.target_modules = sorted({name.rpartition(".")[2] for name in allowed})
            config.target_shapes = linear_shapes(model, config)
        super().inject_adapter(model, adapter_name, *args, **kwargs)
