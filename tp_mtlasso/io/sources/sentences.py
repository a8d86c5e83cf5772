"""Models that sentence-transformers has saved, which that library also loads and tokenises."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file, save_model
from torch import nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.io.sources.encoders import PairScorer, SentenceEncoder, run_for_export
from tp_mtlasso.io.sources.hub import fetch_model_file, read_settings
from tp_mtlasso.io.sources.inputs.sentences import (
    CrossEncoderInputs,
    SentenceInputs,
    SentenceTokenizer,
)
from tp_mtlasso.io.sources.preprocessing import Preprocessing
from tp_mtlasso.io.sources.source import SavedSource
from tp_mtlasso.io.sources.transformers import SAFE_LOADING, TransformersSource
from tp_mtlasso.io.sources.trust import (
    check_sentence_settings,
    check_stages,
    check_weights,
    is_library_stage,
)
from tp_mtlasso.model.pretrained import update_config
from tp_mtlasso.utils.extras import import_optional
from tp_mtlasso.utils.process import suppressing_warnings

MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
# The library reads the first of these that a model has. All but the first are from early releases.
_ENCODER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_CLASS_NAMES = ("SentenceTransformer", "CrossEncoder")


class SentenceSource(TransformersSource):
    """A `SentenceTransformer` or a `CrossEncoder`: any model that has a modules.json.

    Its settings are saved as they were read, apart from the widths. The library's own `save` would
    drop `do_lower_case`, and would write a format that its earlier releases cannot open.
    """

    model: SentenceEncoder | PairScorer

    def _load(self, name: str, config: Any, with_weights: bool) -> None:
        """Check the model's files, let the library load it, and wrap it."""
        self._modules: list[dict[str, Any]] = read_settings(name, MODULES)
        self._class_name = read_settings(name, _MODEL_SETTINGS).get(
            "model_type", "SentenceTransformer"
        )
        self._check_layout(name)
        check_stages(name, self._modules, trusted=self._trusted)
        self._files = self._fetch_files(name)
        self._preprocessing = Preprocessing.load(name, config, "input_ids", trusted=self._trusted)
        if self._preprocessing.tokenizer is None:
            raise ModelError(f"{name} has no tokenizer. Add its files, or prune it from Python.")
        if with_weights:
            check_weights(name, config)
            library_model = self._open(name)
            # The library fills missing weights at random, so transformers is asked about them too.
            with suppressing_warnings():
                core = library_model.transformers_model
                self._load_core(type(core), name, core.config)
        else:
            with self._copy_without_weights(Path(name)) as folder, suppressing_warnings():
                library_model = self._open(str(folder))
        self._core = library_model.transformers_model
        self._keep_foreign_stages(library_model)
        on_pairs = self._class_name == "CrossEncoder"
        constants = SentenceTokenizer(library_model).find_constants(on_pairs=on_pairs)
        self.model = (PairScorer if on_pairs else SentenceEncoder)(library_model, constants)
        self.inputs = (CrossEncoderInputs if on_pairs else SentenceInputs)(
            self.model, library_model
        )
        self.export_fn = run_for_export

    def _check_layout(self, name: str) -> None:
        """Raise `ModelError` unless the model is one encoder in the main folder and its stages."""
        if self._class_name not in _CLASS_NAMES:
            raise ModelError(
                f"{name} is a {self._class_name}. The command takes a SentenceTransformer or a "
                "CrossEncoder. Prune other models from Python."
            )
        first = self._modules[0]
        if first["path"] or (
            is_library_stage(first) and not first["type"].endswith(".Transformer")
        ):
            raise ModelError(
                f"{name} does not begin with one transformers model in its main folder. If it has "
                "one in a subfolder, open it with sentence-transformers and save it again. Prune "
                "other models from Python."
            )

    def _fetch_files(self, name: str) -> dict[str, bytes]:
        """Return the library's settings and the later stages' weights by path, once checked.

        The library takes a file that it cannot fetch for one that is absent, so they are all
        fetched here first.
        """
        encoder = next((file for file in _ENCODER_SETTINGS if read_settings(name, file)), None)
        names = [MODULES, _MODEL_SETTINGS, *filter(None, [encoder])]
        names += [f"{m['path']}/{file}" for m in self._modules[1:] for file in (_CONFIG, _WEIGHTS)]
        paths = {file: fetch_model_file(name, file) for file in names}
        files = {file: path.read_bytes() for file, path in paths.items() if path}
        if not self._trusted:
            others = [file for file in files if file.endswith(".json") and file != encoder]
            check_sentence_settings(
                name,
                config=read_settings(name, _CONFIG),
                encoder=json.loads(files[encoder]) if encoder else {},
                others={file: json.loads(files[file]) for file in others},
            )
        return files

    def _open(self, location: str) -> Any:
        """Return the library's own model, on the CPU."""
        model_class = getattr(
            import_optional("sentence_transformers", "transformers"), self._class_name
        )
        # None replaces any kernel that the configuration names by transformers' built-in code.
        built_in = dict.fromkeys(("attn_implementation", "experts_implementation"))
        return model_class(
            location,
            device="cpu",
            trust_remote_code=self._trusted,
            model_kwargs=SAFE_LOADING | ({} if self._trusted else built_in),
            # The model card would otherwise look a local folder's name up on the Hub.
            model_card_data=model_class.model_card_data_class(local_files_only=True),
        )

    @contextmanager
    def _copy_without_weights(self, saved: Path) -> Iterator[Path]:
        """Yield a temporary copy of a slim model's settings, which the library can open.

        It builds no model without a file of weights, but does fill an empty one at random.
        """
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for file in (saved / _CONFIG, *saved.glob("*.py")):
                shutil.copy(file, folder)
            for module in self._modules[1:]:
                if not is_library_stage(module):
                    shutil.copytree(saved / module["path"], folder / module["path"])
            self._write_files(folder)
            self._preprocessing.save(folder)
            save_file({"unused": torch.zeros(1, device="cpu")}, folder / _WEIGHTS, {"format": "pt"})
            yield folder

    def _keep_foreign_stages(self, library_model: Any) -> None:
        """Add the code and the files of the model's own, trusted stages to those that are saved."""
        dynamic = import_optional("transformers.dynamic_module_utils", "transformers")
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for module, stage in zip(self._modules, library_model.children(), strict=True):
                if type(stage).__module__.startswith("transformers_modules."):
                    dynamic.custom_object_save(stage, folder)
                if module["path"] and not is_library_stage(module):
                    (folder / module["path"]).mkdir()
                    stage.save(str(folder / module["path"]))
            for file in filter(Path.is_file, folder.rglob("*")):
                self._files[file.relative_to(folder).as_posix()] = file.read_bytes()

    def save(self, folder: Path) -> SavedSource:
        """Write the model as the library opens it, or else only the dense model's settings."""
        self._write_files(folder)
        if not update_config(self._core):
            return self._save_without_weights(folder)
        stages = list(zip(self._modules, self.model.stages, strict=True))[1:]
        widths = [self._find_widths(module, stage) for module, stage in stages]
        if None in widths:
            return self._save_without_weights(folder)
        self._save_with_weights(folder)
        for (module, stage), stage_widths in zip(stages, widths, strict=True):
            _update_stage(folder / module["path"], stage, stage_widths or {})
        return SavedSource({}, self._class_name)

    def _write_files(self, folder: Path) -> None:
        """Write the files of the dense model's stages, and the library's settings, to `folder`."""
        for module in self._modules:
            (folder / module["path"]).mkdir(exist_ok=True)
        for file, content in self._files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)

    def _find_widths(self, module: dict[str, Any], stage: Any) -> dict[str, int] | None:
        """Return the widths for a slim stage's settings, or None if no settings describe it."""
        kind = module["type"].rpartition(".")[2]
        if not is_library_stage(module):
            return None if stage.state_dict() else {}
        if type(stage).__name__ != kind:  # The stage was removed.
            return None
        if kind == "Dense":
            layers = [stage.linear, getattr(stage, "residual", stage.linear)]
            if any(type(layer) is not nn.Linear for layer in layers):  # It was factorised.
                return None
            outputs, inputs = stage.linear.weight.shape
            has_projection = stage.use_residual and inputs != outputs
            has_bias = stage.linear.bias is not None
            if hasattr(stage, "residual") != has_projection or has_bias != stage.bias:
                return None
            return {"in_features": inputs, "out_features": outputs}
        if kind == "LayerNorm":
            return {"dimension": len(stage.norm.weight)}
        if kind == "Pooling" and module is self._modules[1]:
            width = self.model.stages[0].get_embedding_dimension()
            return dict.fromkeys(("embedding_dimension", "word_embedding_dimension"), width)
        return {}


def _update_stage(folder: Path, stage: nn.Module, widths: dict[str, int]) -> None:
    """Replace the widths and the weights in a dense stage's folder by those of the slim stage."""
    if widths:
        settings = json.loads((folder / _CONFIG).read_bytes())
        settings |= {key: width for key, width in widths.items() if key in settings}
        (folder / _CONFIG).write_text(json.dumps(settings, indent=2), "utf-8")
    if stage.state_dict():
        save_model(stage, str(folder / _WEIGHTS))
