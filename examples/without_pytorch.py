"""Uses a model from `cellwright export` with onnxruntime and NumPy alone.

python without_pytorch.py tagger.onnx "Ada Lovelace lived in London."
python without_pytorch.py topics.onnx "What a game!"
python without_pytorch.py gestures.onnx "0.1 0.4 0.9 0.3"     channels of a step are joined by commas
python without_pytorch.py sales.onnx sales.csv                 a row for each step, times in ISO 8601
python without_pytorch.py wear.onnx pump.csv                   the rows of one series, likewise
python without_pytorch.py book.onnx "It was a"
"""

import csv
import json
import re
import sys
import unicodedata

import numpy as np
import onnxruntime


class Model:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["cellwright"])
        self.known = set(self.about.get("tokenizer", {}).get("known", ()))

    def run(self, **offered):
        """The outputs by name. The model takes those of the offered inputs that it has."""
        feeds = {each.name: offered[each.name] for each in self.session.get_inputs() if each.name in offered}
        names = [each.name for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feeds), strict=True))

    def tokenize(self, text):
        rules = self.about["tokenizer"]
        text = unicodedata.normalize(rules["normal_form"], text)
        if "clitic" not in rules:
            return re.findall(rules["pattern"], text.casefold() if rules["casefold"] else text)
        tokens, spaces = [], text.strip().count(" ")
        segmented = spaces > 0 and len(text) <= rules["longest_mean_word"] * (spaces + 1)
        for match in re.finditer(r"\S+", text):
            chunk, ends_line = match[0], match[0].endswith(".") and match.end() == len(text)
            is_known = chunk.lower() in self.known and not ends_line
            if is_known or (segmented and re.fullmatch(rules["unspaced"], chunk)):
                tokens.append(chunk)
                continue
            for piece in re.findall(rules["pattern"], chunk):
                clitic = piece.lower() not in self.known and re.fullmatch(rules["clitic"], piece)
                tokens += clitic.groups() if clitic else [piece]
        return tokens


def text_inputs(sentences):
    """Lists of tokens as arrays shaped (time, batch), in each form that a model may ask for."""
    steps = max(1, *map(len, sentences))
    words = np.array([[*tokens, *[""] * (steps - len(tokens))] for tokens in sentences], object).T
    return {
        "tokens": words,
        "words": words,
        "lower_words": np.frompyfunc(str.lower, 1, 1)(words),
        "code_points": np.ascontiguousarray(words.astype(str)).view(np.int32).reshape(*words.shape, -1),
        "lengths": np.array([len(tokens) for tokens in sentences]),
    }


def tag(model, texts):
    """For each text, pairs of a token and its tag."""
    sentences = [model.tokenize(text) for text in texts]
    tags = model.run(**text_inputs(sentences))["tags"]
    return [list(zip(tokens, column, strict=False)) for tokens, column in zip(sentences, tags.T, strict=True)]


def example_inputs(model, examples):
    """Texts, dicts of texts by column, or arrays shaped (time, channels), as the model takes them."""
    if "texts" in model.about:
        joint = f" {model.about['text_separator']} "
        examples = [joint.join(row[name] for name in model.about["texts"]) for row in examples]
    if model.about["kind"] == "texts":
        return text_inputs([model.tokenize(text) for text in examples])
    values = np.full((max(map(len, examples)), len(examples), model.about["channels"]), np.nan)
    for number, example in enumerate(examples):
        values[: len(example), number] = example
    return {"values": values}


def classify(model, examples):
    """For each example its label, or its list of labels, and the probability of each class."""
    outputs, classes = model.run(**example_inputs(model, examples)), model.about["classes"]
    tables = [dict(zip(classes, row, strict=True)) for row in outputs["probabilities"].tolist()]
    if "labels" in outputs:
        outputs["label"] = [np.array(classes)[flags].tolist() for flags in outputs["labels"]]
    return list(zip(outputs["label"], tables, strict=True))


def regress(model, examples):
    return model.run(**example_inputs(model, examples))["prediction"].tolist()


def table_inputs(model, rows):
    """The rows of one series, oldest first. Each maps column names to text, which is empty in a gap.

    Times are in ISO 8601, or else plain numbers.
    """

    def category(text):
        try:
            return f"{float(text):.15g}"
        except ValueError:
            return text.strip().casefold()

    about = model.about
    values = [[float(row[name] or "nan") for name in about["values"]] for row in rows]
    categories = [[category(row[name]) for name in about["categories"]] for row in rows]
    inputs = {"values": np.array(values), "categories": np.array(categories, object)}
    if kind := {each.name: each.type for each in model.session.get_inputs()}.get("times"):
        times = [" ".join(row[name] for name in about["time"]) for row in rows]
        is_dated = kind == "tensor(int64)"
        inputs["times"] = (
            np.array(times, "datetime64[us]").astype(np.int64) if is_dated else np.array(times, float)
        )
        if (np.diff(inputs["times"]) <= 0).any():
            raise ValueError("the times must rise from row to row")
    return {name: array[:, None] for name, array in inputs.items()}


def forecast(model, rows):
    """The steps after the last row: a number each, or a list of it and its quantiles.

    There is a row for each step. With known columns, the last `horizon` rows are the ones forecast.
    """
    outputs = model.run(**table_inputs(model, rows))
    if "quantiles" in outputs:
        return np.column_stack([outputs["forecast"][0], outputs["quantiles"][0]]).tolist()
    return outputs["forecast"][0].tolist()


def answer_table(model, rows):
    """An answer at each step of a series of sensor readings, or one for the whole series."""
    answers = next(iter(model.run(**table_inputs(model, rows)).values()))
    return (answers[:, 0] if model.about["per"] == "step" else answers).tolist()


def next_tokens(model, text):
    """The log-probability of each token of the vocabulary, were it to follow the text."""
    outputs = model.run(**text_inputs([[model.about["line_end"], *model.tokenize(text)]]))
    return dict(zip(model.about["vocabulary"], outputs["log_probabilities"][-1, 0].tolist(), strict=True))


def predict(model, argument):
    answer = regress if model.about["task"] == "regress" else classify
    match model.about["task"], model.about.get("kind"):
        case "tag", _:
            return tag(model, [argument])[0]
        case _, "texts":
            return answer(model, [json.loads(argument) if "texts" in model.about else argument])[0]
        case _, "sequences":
            return answer(model, [np.array([step.split(",") for step in argument.split()], float)])[0]
        case _, "series":
            with open(argument, encoding="utf-8-sig", newline="") as file:
                return answer_table(model, list(csv.DictReader(file)))
        case "forecast", _:
            with open(argument, encoding="utf-8-sig", newline="") as file:
                return forecast(model, list(csv.DictReader(file)))
        case _:
            return dict(sorted(next_tokens(model, argument).items(), key=lambda pair: -pair[1])[:10])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    loaded = Model(sys.argv[1])
    for each in sys.argv[2:]:
        print(json.dumps(predict(loaded, each)))
