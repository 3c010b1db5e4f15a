"""From a saved model and a file to a job, against plain transformers."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import cli
from tiny_transformers import SIZES, tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional as F

from landscape_service import JobError, data, run, save, sweep

WORDS = ["?", "</s>", "a", "b", "c", "d", "007", "NA", "2020-01-01", "4", "user", "bot"]
LINES = ["a b c d", "d c b a a", "b b"]
ROWS = [("a b", "007"), ("c", "NA d"), ("d d a", "2020-01-01"), ("b", "4")]
LABELS = [
    "tabby, tabby cat",
    "Golden retriever",
    "crane",
    "crane, bird",
    "ear, spike",
    "spike, nail",
]
THREE_POINTS = {"grid.x.points": 3, "grid.y": None}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def language_model(folder, template=None, dtype=torch.float32):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    settings = {"vocab_size": len(WORDS), "initializer_range": 0.3, "eos_token_id": 1}
    model = tiny(transformers.LlamaForCausalLM, tie_word_embeddings=True, **settings).to(dtype)
    model.save_pretrained(folder)
    return model


def tokens(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def origin_of(model, source):
    result = cli("init", model, source)
    assert result.exit_code == 0, result.stderr
    return run("job.toml", inline=True, settings=THREE_POINTS).sel(x=0)


def test_text(tmp_path):
    model = language_model(tmp_path / "model")
    (tmp_path / 'my "notes" [1].txt').write_text("\n".join(LINES))
    ids = tokens(" ".join(LINES))
    found = origin_of("model", 'my "notes" [1].txt')
    assert found.test_loss == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


@pytest.mark.parametrize("template", [None, "user {{ messages[0].content }} bot"])
def test_answers_alone_are_scored(tmp_path, template):
    model, losses, rows = language_model(tmp_path / "model", template), [], list(ROWS)
    prompts = [tokens(f"user {prompt} bot" if template else prompt) for prompt, _ in rows]
    for number in (0, 2):  # These get the answers that the model gives, if it ends them.
        said = model.generate(prompts[number], max_new_tokens=5, do_sample=False)
        said = [WORDS[token] for token in said[0, prompts[number].shape[1] :]]
        rows[number] = rows[number][0], " ".join(word for word in said if word != "</s>") or "a"
    for prompt, (_, answer) in zip(prompts, rows, strict=True):
        logits = model(torch.cat([prompt, tokens(answer)], 1)).logits[0, prompt.shape[1] - 1 : -1]
        losses += F.cross_entropy(logits, tokens(answer)[0], reduction="none").tolist()
    lines = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in rows]
    (tmp_path / "qa.jsonl").write_text("\n".join(lines))
    found = origin_of("model", "qa.jsonl")
    assert found.test_loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert "test_exact_match" in found


def test_exact_match_counts_the_answers_that_a_trained_model_gives(tmp_path):
    model = language_model(tmp_path / "model")
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for ids in [tokens(f"{prompt} {answer} </s>") for prompt, answer in ROWS] * 60:
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    rows = [*ROWS[:3], ("c", "NA")]  # The model goes on after the last one's answer.
    (tmp_path / "qa.csv").write_text("\n".join(map(",".join, [("prompt", "answer"), *rows])))
    (batch,) = data.answers(str(tmp_path / "model"), "qa.csv")
    assert data.exact_match(model, batch, str(tmp_path / "model"))["exact_match"] == 0.75


def test_files_as_users_save_them_give_the_clean_files_batches(tmp_path):
    language_model(model := str(tmp_path / "model"))
    rows = [json.dumps({"prompt": p, "answer": 4 if a == "4" else a}) for p, a in ROWS]
    clean = {
        "txt": "\n".join(LINES),
        "jsonl": "\n".join(rows),
        "csv": "\n".join(map(",".join, [("prompt", "answer"), *ROWS])),
    }
    for ending, contents in clean.items():
        untidy = contents.replace("prompt", " Prompt").replace("answer", "ANSWER")
        untidy = (
            "\ufeff\r\n" + untidy.replace("\n", "\r\n\r\n") + "\r\n" + ",\r\n" * (ending == "csv")
        )
        (tmp_path / f"clean.{ending}").write_text(contents)
        (tmp_path / f"untidy.{ending}").write_bytes(untidy.encode())
        read = data.text if ending == "txt" else data.answers
        expected = read(model, f"clean.{ending}")
        torch.testing.assert_close(read(model, f"untidy.{ending}"), expected)
        if ending != "txt":
            labels = expected[0]["labels"]
            assert labels[labels >= 0].tolist() == tokens(" ".join(a for _, a in ROWS))[0].tolist()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf\r\n \r\n", "is empty"),
        ("a.txt", "a b".encode("utf-16"), "UTF-8"),
        ("a.csv", b"prompt,answer\n", "is empty"),
        ("a.csv", b"prompt,text\na,b\n", "no column 'answer'"),
        ("a.csv", b"prompt,question,answer\na,b,c\n", "both prompt and question"),
        ("a.csv", b"prompt,answer\na,\n", "Row 1 of a.csv has no text under 'answer'"),
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}\n{"prompt"', "Row 2 of a.jsonl is not JSON"),
        ("a.parquet", b"PAR1", "must be a text file"),
    ],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, name, contents, cause):
    language_model(tmp_path / "model")
    (tmp_path / name).write_bytes(contents)
    result = cli("init", "model", name)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert not os.path.exists("job.toml")


def test_an_unknown_task_is_refused_and_no_file_is_replaced(tmp_path):
    tiny(transformers.BertForMaskedLM).save_pretrained("model")
    (tmp_path / "a.txt").write_text("a b")
    assert "is a BertForMaskedLM" in cli("init", "model", "a.txt").stderr
    (tmp_path / "job.toml").write_text("mine")
    assert cli("init", "model", "a.txt").exit_code == 2
    assert (tmp_path / "job.toml").read_text() == "mine"


def test_images(tmp_path):
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, id2label=dict(enumerate(LABELS)), initializer_range=0.3, **SIZES
    )
    (model := transformers.ViTForImageClassification(config).eval()).save_pretrained("model")
    (processor := transformers.ViTImageProcessor(size=8)).save_pretrained("model")
    pictures, generator = [], np.random.default_rng(0)
    for folder, mode in [("Tabby_cat", "RGB"), ("golden-retriever", "L"), ("crane", "RGBA")]:
        (tmp_path / "pets" / folder).mkdir(parents=True)
        picture = Image.fromarray(generator.integers(255, size=(9, 11, 3), dtype=np.uint8))
        picture.convert(mode).save(tmp_path / "pets" / folder / "1.PNG")
        pictures.append(picture.convert(mode).convert("RGB"))
        for stray in (".DS_Store", "._1.png", "notes.txt", "../Thumbs.db"):
            (tmp_path / "pets" / folder / stray).write_text("x")
    expected = model(**processor(pictures, return_tensors="pt"), labels=torch.arange(3)).loss
    assert origin_of("model", "pets").test_loss == pytest.approx(expected.item(), rel=1e-5)
    (tmp_path / "pets" / "crane").rename(tmp_path / "pets" / "lion")
    with pytest.raises(JobError, match=r"(?s)labels: lion\..*'Golden retriever'"):
        data.images("model", "pets")
    (tmp_path / "pets" / "lion").rename(tmp_path / "pets" / "spike")
    with pytest.raises(JobError, match="could be any of"):
        data.images("model", "pets")


def test_a_saved_folder_opens_with_its_tokenizer_and_gives_the_points_loss(tmp_path):
    language_model(tmp_path / "model", dtype=torch.bfloat16)
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    cli("init", "model", "a.txt")
    line = run("job.toml", inline=True, settings=THREE_POINTS)
    for x in line.x.values[[0, -1]]:  # The second replaces the first.
        save(line, "tuned-v1.5", x)
        model = transformers.AutoModelForCausalLM.from_pretrained("tuned-v1.5")
        ids = transformers.AutoTokenizer.from_pretrained("tuned-v1.5")(" ".join(LINES)).input_ids
        loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
        assert loss == pytest.approx(line.test_loss.sel(x=x).item(), rel=1e-5)
    with pytest.raises(JobError, match="is an input of this job"):
        save(line, "model", 0.1, overwrite=True)
    with pytest.raises(JobError, match="did not write it"):
        save(line, "runs", 0.1)


def test_only_a_model_that_can_is_saved_as_a_folder():
    batches = [(torch.randn(4, 2), torch.randn(4, 1))]
    line = sweep(torch.nn.Linear(2, 1), batches, F.mse_loss, x=(-1, 1, 3), y=None)
    with pytest.raises(JobError, match="no `save_pretrained`"):
        save(line, "folder", 0.5)
    assert not os.listdir()
