"""Which pair of towers made some rows, and the names that it goes by."""

import re
from typing import Literal

from pydantic import Field

from tbsg_runtime.io.storage import Frozen

View = Literal["whole", "centre"]


class Encoder(Frozen):
    """An image tower and a text tower that share one space."""

    name: str = Field(pattern=r"^[\w.-]+/[\w.-]+$")  # open_clip's NAME/TAG, which fixes the weights
    width: int = Field(ge=1)
    context: int = Field(ge=3)  # the tokens that the text tower reads, with its marks
    causal: bool  # CLIP's own kind of text tower, whose sentences can be packed. Any other needs its padding.
    cleaning: Literal["lower", "canonicalize", "whitespace"]  # of text, by open_clip's names
    side: int = Field(ge=1, le=2048)  # of the square that the image tower sees
    view: View = "whole"  # the frame squashed into that square, or only its middle

    @property
    def backbone(self) -> str:
        """Its name for `--backbone`."""
        return next((short for short, each in BUILT_IN.items() if each.name == self.name), self.name)

    def seeing(self, view: View) -> "Encoder":
        return self.model_copy(update={"view": view})

    def shares_space(self, other: "Encoder") -> bool:
        """Equal in all but the view, which changes what a row shows and not what its numbers mean."""
        return self == other.seeing(self.view)

    def answers_to(self, stated: str) -> bool:
        """Whether another tool's name for a model can mean this one. A name without weights may mean any."""
        architecture = self.name.partition("/")[0]
        if found := built_in(stated):
            return found.name == self.name
        return _plain(usual_name(stated)).endswith(_plain(self.name)) or _plain(stated) == _plain(architecture)


SIGLIP2 = Encoder(name="ViT-B-16-SigLIP2/webli", width=768, context=64, causal=False, cleaning="canonicalize", side=224)
CLIP = Encoder(name="ViT-B-32-quickgelu/openai", width=512, context=77, causal=True, cleaning="lower", side=224)
BUILT_IN = {"siglip2": SIGLIP2, "clip": CLIP}
DEFAULT = SIGLIP2
VGG_MODEL = "timm/vgg16.tv_in1k"  # It has no text tower, so it is no `Encoder`.
NAMES = "The encoders are siglip2, clip, and open_clip's by NAME/TAG, such as ViT-B-32/laion2b_s34b_b79k."
_SPELLINGS = {
    "siglip2": r"siglip2|(hfhub)?(timm)?vitb16siglip2(webli)?|(google)?siglip2basepatch16224",
    "clip": r"clip|(hfhub)?(timm|openai|sentencetransformers)?(clip)?(vit)?b(ase)?(patch)?32(clip224)?(openai)?"
    r"|(?=.*openai).*b(ase)?(patch)?32.*|.*clipvitbasepatch32",
}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]|quickgelu", "", name.lower())


def usual_name(backbone: str) -> str:
    """Our spelling. OpenAI's own, such as ViT-B/16, means OpenAI's weights."""
    if known := built_in(backbone):
        return known.backbone
    return re.sub(r"^(ViT-[BL])/(\d+)$", r"\1-\2-quickgelu/openai", backbone)


def built_in(name: str) -> Encoder | None:
    """The built-in encoder that a name means for certain, in any tool's spelling."""
    if name == "ViT-B-32":  # open_clip's spelling, without the tag that tells OpenAI's weights from LAION's
        return None
    return next((BUILT_IN[short] for short, each in _SPELLINGS.items() if re.fullmatch(each, _plain(name))), None)
