"""Extract fields from text into a typed Parquet table. Start `promptmill serve --model ...` first."""

from typing import Literal

import pandas
from pydantic import BaseModel

from promptmill import Client

REVIEWS = pandas.DataFrame(
    {
        "product": ["kettle", "lamp"],
        "review": ["Boils in a minute, and I would buy it again. Five stars.", "It broke in a week. One star."],
    }
)


class Review(BaseModel):
    mood: Literal["pleased", "displeased"]
    stars: Literal[1, 2, 3, 4, 5]
    would_buy_again: bool


with Client() as client:
    table = client.map(
        "Describe this review of a {product} in JSON: {review}",
        REVIEWS,
        output="reviews.parquet",
        chat=True,
        schema=Review,
        temperature=0,
        max_tokens=100,
    )
print(table.to_pandas()[["product", *Review.model_fields]])
