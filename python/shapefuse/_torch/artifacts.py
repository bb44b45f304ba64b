"""Carrying built kernels in `torch.compiler.save_cache_artifacts`.

A process may load artifacts before it has imported this back end, so they travel as Inductor's
kind, which PyTorch unpacks into a folder. The next compilation moves them into the kernel cache,
whose names are digests of all that a kernel depends on: one that does not fit is never asked for.
"""

import contextlib
import functools
import io
import os
import re
import stat
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._inductor.codecache import FxGraphCache, InductorCacheArtifact

from shapefuse import _C
from shapefuse._torch import patches

_KEY = "shapefuse"
_ENTRY = re.compile(r"[0-9a-f]{64}(\.variant)?")
_STARTED = time.time() - 1  # a file's times lag behind the clock


def _used_kernels() -> bytes | None:
    """The cache renews an entry's time when it is used."""
    entries = (path for path in Path(_C.cache_folder()).glob("*") if _ENTRY.fullmatch(path.name))
    used = sorted(path for path in entries if path.stat().st_mtime >= _STARTED)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in used:
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return packed.getvalue() if used else None


def _with_kernels(serialize: Any) -> Callable[..., Any]:
    @functools.wraps(serialize)
    def with_kernels() -> Any:
        if kernels := _used_kernels():
            serialize.__self__.record_artifact(InductorCacheArtifact.type(), _KEY, kernels)
        return serialize()

    return staticmethod(with_kernels)


def save_kernels_too() -> None:
    patches.install("torch.compiler._cache:CacheArtifactManager.serialize", _with_kernels)


def adopt_loaded_kernels() -> None:
    for path in Path(FxGraphCache._get_tmp_dir_for_key(_KEY)).glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            about = os.fstat(file.fileno())  # kernels are code, and the folder may be anyone's
            if about.st_uid == os.geteuid() and not about.st_mode & stat.S_IWOTH:
                _unpack(zipfile.ZipFile(file), Path(_C.cache_folder()))
                path.unlink()


def _unpack(archive: zipfile.ZipFile, cache: Path) -> None:
    cache.mkdir(0o700, parents=True, exist_ok=True)
    for name in filter(_ENTRY.fullmatch, archive.namelist()):
        with tempfile.NamedTemporaryFile(dir=cache, prefix=name[:64], delete=False) as aside:
            aside.write(archive.read(name))
        Path(aside.name).replace(cache / name)
