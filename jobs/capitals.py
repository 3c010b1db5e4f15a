"""Questions for a chat model, scored by its loss on the answers and by what it generates."""

from functools import cache
from typing import Any

from transformers import AutoTokenizer

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "Spain": "Madrid",
    "Germany": "Berlin",
    "Russia": "Moscow",
    "Greece": "Athens",
}


@cache
def _tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name, padding_side="left")


def batches(tokenizer: str) -> list[dict[str, Any]]:
    encode = _tokenizer(tokenizer)
    chats = [[{"role": "user", "content": f"What is the capital of {c}?"}] for c in CAPITALS]
    prompts = encode.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answers = [f"The capital of {country} is {city}." for country, city in CAPITALS.items()]
    texts = map("".join, zip(prompts, answers, strict=True))
    whole = encode(list(texts), padding=True, return_tensors="pt")
    labels = whole["input_ids"].clone()
    for row, answer in zip(labels, encode(answers)["input_ids"], strict=True):
        row[: -len(answer)] = -100
    questions = dict(encode(prompts, padding=True, return_tensors="pt"))
    return [{"whole": {**whole, "labels": labels}, "questions": questions}]


def score(model: Any, batch: dict[str, Any], tokenizer: str) -> dict[str, Any]:
    encode, questions = _tokenizer(tokenizer), batch["questions"]
    tokens = model.generate(**questions, max_new_tokens=8, do_sample=False)
    answers = encode.batch_decode(tokens[:, questions["input_ids"].shape[1] :])
    hits = [city in answer for city, answer in zip(CAPITALS.values(), answers, strict=True)]
    return {"loss": model(**batch["whole"]).loss, "correct": sum(hits) / len(hits)}
