"""The options that ask for transcription."""

from typing import Annotated

from typer import BadParameter, Option

Transcribe = Annotated[
    bool | None,
    Option("--speech/--no-speech", help="Transcribe videos that have no subtitles. A library remembers it."),
]
SpeechModel = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="The Whisper model. It implies --speech. [default: openai/whisper-base]"),
]


def speech_asked(speech: bool | None, model: str | None) -> bool | str | None:
    if model and speech is False:
        raise BadParameter("--no-speech and --speech-model contradict each other.")
    return model or speech
