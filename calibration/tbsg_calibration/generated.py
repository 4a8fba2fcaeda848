"""Inputs that encoders are calibrated and checked on, so that neither needs anyone's data."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SENTENCES = (
    "a dog",
    "sunset",
    "a person opens the door",
    "two children play football in a park",
    "a woman in a red coat is talking to the camera",
    "close up of hands slicing an onion on a wooden board",
    "a white van turns left at the crossing",
    "the title appears on a black screen",
    "someone sits down on the sofa and starts reading a book",
    "a crowd cheers as the singer walks onto the stage",
    "cartoon characters fight in a video game",
    "waves break on the rocks",
    "a chart with the numbers 2019 and 45 percent",
    "the man on the left picks up a box, carries it across the room, puts it on a shelf and then leaves the picture",
    "un oiseau se pose sur une branche",
    "一只猫在睡觉",
)


def pictures(side: int, count: int, seed: int) -> np.ndarray:
    """[count, side, side, 3] in bytes: shapes of every size on a smooth ground, as natural pictures roughly are."""
    return np.stack([_picture(side, np.random.default_rng([seed, index]), index) for index in range(count)])


def _picture(side: int, rng: np.random.Generator, index: int) -> np.ndarray:
    cells = (2, 4, 8, 24)[index % 4]
    ground = Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8))
    image = Image.blend(ground, ground.convert("L").convert("RGB"), rng.random()).resize((side, side))
    draw = ImageDraw.Draw(image)
    for _ in range((20, 150, 3)[index % 3]):
        centre, reach = side * rng.random(2), side * (rng.random(2) ** 3 / 2 + 0.01)
        colour = np.clip(rng.integers(256) + rng.normal(0, 40, 3), 0, 255).astype(int)
        shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
        shape([*(centre - reach), *(centre + reach)], fill=tuple(colour.tolist()))
    if index % 2:
        draw.text((side / 20, side / 2), "Open door 42", font_size=side / 8)
    return np.asarray(image.filter(ImageFilter.GaussianBlur(rng.random())))
