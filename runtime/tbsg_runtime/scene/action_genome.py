"""Action Genome's classes (Ji et al.), in STTran's order, spelt as words."""

import re

OBJECTS = (
    *("person", "bag", "bed", "blanket", "book", "box", "broom", "chair", "closet/cabinet", "clothes"),
    *("cup/glass/bottle", "dish", "door", "doorknob", "doorway", "floor", "food", "groceries", "laptop", "light"),
    *("medicine", "mirror", "paper/notebook", "phone/camera", "picture", "pillow", "refrigerator", "sandwich"),
    *("shelf", "shoe", "sofa/couch", "table", "television", "towel", "vacuum", "window"),
)
ATTENTION = ("looking at", "not looking at", "unsure")
SPATIAL = ("above", "beneath", "in front of", "behind", "on the side of", "in")  # These run from object to person.
CONTACT = (
    *("carrying", "covered by", "drinking from", "eating", "have it on the back", "holding", "leaning on", "lying on"),
    *("not contacting", "other relationship", "sitting on", "standing on", "touching", "twisting", "wearing"),
    *("wiping", "writing on"),
)
PREDICATES = ATTENTION + SPATIAL + CONTACT
LABELS = OBJECTS + PREDICATES


def letters(name: str) -> str:
    """The data set spells one name as "closet/cabinet" and "closetcabinet", and another with and without "_"."""
    return re.sub(r"[^a-z]", "", name.lower())


BY_LETTERS = {letters(label): label for label in LABELS}
