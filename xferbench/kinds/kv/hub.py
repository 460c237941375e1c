"""Finds a model's config: on disk, or else on the Hugging Face Hub."""

import contextlib
import os
import re
from pathlib import Path

from xferbench import packages
from xferbench.errors import UsageError
from xferbench.kinds.kv.options import CONFIG_FILE, QUANTISATION_FILE

_TIMEOUT_S = 10


def find_config(name: str) -> Path:
    """Returns the config's path, downloading it for a Hub name. A name that may be a mistyped path is never sent."""
    if os.path.isdir(name):
        return Path(name, CONFIG_FILE)
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.lower().endswith(".json")
    if os.path.exists(name) or not is_hub_name:
        return Path(name)
    if os.path.isdir(owner := name.partition("/")[0]):
        raise UsageError(f"--model {name}: no such file or folder in {owner}/ (a Hub name works from another folder)")
    return _download(name)


def _download(name: str) -> Path:
    packages.require("huggingface_hub", f"--model {name}: no such file or folder, and asking the Hub")
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        try:  # Probe first, because a download would keep retrying a Hub that cannot be reached.
            get_hf_file_metadata(hf_hub_url(name, CONFIG_FILE), timeout=_TIMEOUT_S)
            is_offline = False
        except errors.HfHubHTTPError:
            raise
        except Exception:
            is_offline = True
        config = Path(hf_hub_download(name, CONFIG_FILE, local_files_only=is_offline))
        with contextlib.suppress(errors.EntryNotFoundError):  # few models have a quantisation file
            hf_hub_download(name, QUANTISATION_FILE, revision=config.parent.name, local_files_only=is_offline)
        return config
    except errors.GatedRepoError:
        why = "the model of that name on the Hub is gated: accept its terms, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        why = "the Hub has no such model (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        why = f"the Hub at {constants.ENDPOINT} cannot be reached; download the model's {CONFIG_FILE} elsewhere"
    except errors.EntryNotFoundError:
        why = f"the model of that name on the Hub has no {CONFIG_FILE}"
    except Exception as error:  # the library's HTTP client, and so its errors, change between releases
        why = f"asking the Hub failed: {(str(error).strip() or repr(error)).splitlines()[0]}"
    raise UsageError(f"--model {name}: no such file or folder, and {why}")
