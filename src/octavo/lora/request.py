from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter that PEFT has saved, in a folder or on the hub."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False  # read the files again, even if they seem unchanged

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
