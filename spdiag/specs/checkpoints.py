"""What can be known about a diffusers checkpoint without torch, and so before any rank starts."""

import json
from pathlib import Path

from spdiag.errors import SpdiagError
from spdiag.specs.models import MODELS, Model


def weight_files(folder: Path) -> list[Path]:
    """The transformer's safetensors files, given its own folder or the whole pipeline's."""
    for home in (folder / "transformer", folder):
        if files := sorted(home.glob("*.safetensors")):
            return files
    cause = "holds no .safetensors files" if folder.is_dir() else "is not a folder"
    raise SpdiagError(f"--weights {folder} {cause}; name a diffusers checkpoint or its transformer folder")


def checkpoint_model(folder: Path) -> Model | None:
    """The model that the checkpoint's config.json describes; None without one."""
    path = weight_files(folder)[0].with_name("config.json")
    if not path.is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
        found = str(config["_class_name"]), config["num_attention_heads"], config["attention_head_dim"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SpdiagError(f"{path} is not a diffusers transformer's configuration ({error!r})") from None
    for model in MODELS:
        if found == (f"{model.name.title()}Transformer3DModel", model.heads, model.head_dim):
            return model
    raise SpdiagError(f"{path} describes a {found[0]!r} with {found[1]!r} heads of {found[2]!r}, which spdiag lacks")
