"""Files on the Hugging Face Hub, and the client's cache of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from kernweave.support.errors import ModelError, one_line

if TYPE_CHECKING:
    from huggingface_hub import HfUri

HUB = "hf://"


def parse_address(address: str) -> HfUri:
    """Parses the address of a repository, or of a file in one."""
    from huggingface_hub import parse_hf_uri  # A local model does not pay for this import.

    try:
        uri = parse_hf_uri(address)
    except ValueError as error:
        reason = one_line(error)
        raise ModelError(f"{address}: a hub address is hf://owner/repo/file. {reason}") from None
    if uri.is_bucket:
        raise ModelError(f"{address}: models are read from repositories, not from buckets")
    return uri


def _reason(error: BaseException) -> str:
    """Returns why a download failed.

    The client blames the connection for most refusals, and keeps the hub's answer as the cause.
    """
    from huggingface_hub.errors import HfHubHTTPError

    if not isinstance(error, HfHubHTTPError) and isinstance(error.__cause__, HfHubHTTPError):
        error = error.__cause__
    return one_line(error)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors share no base class with its transport's.
        raise ModelError(f"{name}: cannot download it: {_reason(error)}") from None


def _download(uri: HfUri, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _downloading(name):
        where: dict[str, Any] = {"repo_type": uri.type, "revision": uri.revision}
        return Path(hf_hub_download(uri.id, uri.path_in_repo, **where))


class HubFile(NamedTuple):
    """A downloaded file. Its neighbours come from the same commit, even if the branch moves on."""

    uri: HfUri  # Its revision is that commit.
    path: Path

    @staticmethod
    def download(address: str) -> HubFile:
        if not (uri := parse_address(address)).path_in_repo:
            raise ModelError(f"{address}: a hub address is hf://owner/repo/file")
        path = _download(uri, address)
        # The cache keeps a file as snapshots/COMMIT/PATH.
        commit = path.parents[len(PurePosixPath(uri.path_in_repo).parts) - 1].name
        return HubFile(replace(uri, revision=commit), path)

    @property
    def _folder(self) -> PurePosixPath:
        return PurePosixPath(self.uri.path_in_repo).parent

    def neighbour(self, location: str) -> Path:
        uri = replace(self.uri, path_in_repo=str(self._folder / location))
        return _download(uri, uri.to_uri())

    def folder_with(self, patterns: Sequence[str]) -> Path:
        """Downloads the neighbours that match a pattern, and returns the file's folder."""
        from huggingface_hub import is_offline_mode, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class TransientBar(tqdm):
            """A progress bar that shows only on a terminal and then clears.

            Most runs fetch nothing.
            """

            def __init__(self, *arguments: Any, **options: Any) -> None:
                start: Any = super().__init__
                start(*arguments, **options | {"disable": None, "leave": False})

        with _downloading(replace(self.uri, path_in_repo="").to_uri()):
            snapshot_download(
                self.uri.id,
                repo_type=self.uri.type,
                revision=self.uri.revision,
                allow_patterns=[str(self._folder / pattern) for pattern in patterns],
                local_files_only=is_offline_mode(),  # Some clients list a commit even when offline.
                tqdm_class=TransientBar,
            )
        return self.path.parent


def blob_folders(folder: Path) -> list[Path]:
    """Returns where the files of a folder in a hub cache really lie, since each is only a link.

    That is the repository's own `blobs`, or the one at the cache's top that repositories share.
    """
    repositories = [path.parent for path in folder.parents if path.name == "snapshots"]
    caches = [path.parent for path in repositories if "--" in path.name]
    return [(path / "blobs").resolve() for path in (*repositories, *caches)]
