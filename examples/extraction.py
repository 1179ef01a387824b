"""Extract fields from text into a typed Parquet table."""

from typing import Literal

from pydantic import BaseModel

from promptmill import Pool

REVIEWS = [{"review": "It broke in a week. One star."}]


class Review(BaseModel):
    mood: Literal["pleased", "displeased"]
    stars: Literal[1, 2, 3, 4, 5]
    would_buy_again: bool


with Pool("Qwen/Qwen2.5-7B-Instruct") as pool:
    template = "Describe this review in JSON: {review}"
    table = pool.map(template, REVIEWS, output="reviews.parquet", chat=True, schema=Review, temperature=0)
print(table.to_pandas())
