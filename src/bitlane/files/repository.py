"""A model repository on the Hugging Face hub or, when the hub is out of reach, what is cached of it.

huggingface_hub is imported only on use: it takes longer to import than a small model takes to load.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from bitlane.errors import BitlaneError

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", re.ASCII)
LISTING_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Repository:
    id: str
    files: list[str]
    cached: dict[str, Path] | None = None  # only when offline

    def fetch(self, names: list[str]) -> Path:
        """Make these files local, side by side as in the repository, and return the path of the first."""
        if missing := [name for name in names if name not in self.files]:
            raise BitlaneError(f"{self} lacks {missing[0]}; {self.remedy('choose another model')}")
        paths = [self._download(name) if self.cached is None else self.cached[name] for name in names]
        return paths[0]

    def remedy(self, when_online: str) -> str:
        return when_online if self.cached is None else f"connect to the hub, or {when_online}"

    def __str__(self) -> str:
        return self.id if self.cached is None else f"the offline copy of {self.id}"

    def _download(self, name: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.id, name))
        except errors.GatedRepoError as error:
            raise BitlaneError(
                f"{self.id} is gated; accept its terms on huggingface.co, then run `hf auth login`"
            ) from error
        except Exception as error:  # the HTTP client and the Xet client each have errors of their own
            raise BitlaneError(
                f"cannot download {name} from {self.id}: {_summary(error)}; "
                "check the connection and the free disk space, then try again"
            ) from error


def open_repository(id: str) -> Repository:
    from huggingface_hub import errors, model_info

    try:
        info = model_info(id, timeout=LISTING_TIMEOUT_SECONDS)
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BitlaneError(
            f"{id} is neither a file nor a repository on the Hugging Face hub; "
            "check the name or, if it is private, run `hf auth login`"
        ) from error
    except Exception as error:
        if cached := _cached_files(id):
            return Repository(id, sorted(cached), cached)
        raise BitlaneError(
            f"{id} is not a file, is not cached, and the Hugging Face hub cannot be reached "
            f"({_summary(error)}); check the connection, or give the path of a file"
        ) from error
    return Repository(id, sorted(file.rfilename for file in info.siblings or ()))


def _cached_files(id: str) -> dict[str, Path]:
    """Each file that was downloaded to its end: that of the main branch, or else the newest copy."""
    from huggingface_hub import errors, scan_cache_dir

    try:
        repos = [repo for repo in scan_cache_dir().repos if (repo.repo_type, repo.repo_id) == ("model", id)]
    except errors.CacheNotFound:
        return {}
    return {
        file.file_path.relative_to(revision.snapshot_path).as_posix(): file.file_path
        for repo in repos
        for revision in sorted(repo.revisions, key=lambda revision: ("main" in revision.refs, revision.last_modified))
        for file in revision.files
    }


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
