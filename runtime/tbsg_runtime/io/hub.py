"""Before anything is fetched from Hugging Face."""

LONGEST_WAIT_S = 86_400


def limit_wait() -> None:
    """Mirrors have their users set HF_HUB_ETAG_TIMEOUT to decades, and the hub's client overflows past 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_S)
