"""A two-layer network on scikit-learn's handwritten digits, in NumPy, trained by `ph.fit`.

Needs scikit-learn. Run: python examples/digits_mlp.py
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import paramhub as ph


def new_model(inputs=64, hidden=128, classes=10):
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(0, np.sqrt(2 / inputs), (inputs, hidden)),
        "b1": np.zeros(hidden),
        "w2": rng.normal(0, np.sqrt(1 / hidden), (hidden, classes)),
        "b2": np.zeros(classes),
    }


def forward(model, x):
    hidden = np.maximum(x @ model["w1"] + model["b1"], 0)
    logits = hidden @ model["w2"] + model["b2"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradients(model, x, y):
    """Of the batch's mean cross-entropy."""
    hidden, probabilities = forward(model, x)
    error = (probabilities - np.eye(10)[y]) / len(y)
    hidden_error = error @ model["w2"].T * (hidden > 0)
    return {"w1": x.T @ hidden_error, "b1": hidden_error.sum(axis=0), "w2": hidden.T @ error, "b2": error.sum(axis=0)}


def main():
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, labels, test_size=0.25, random_state=0, stratify=labels)

    def validate(model):
        return {"accuracy": np.mean(forward(model, x_test)[1].argmax(axis=1) == y_test)}

    with ph.Cluster(workers=2) as cluster:
        result = ph.fit(
            cluster,
            new_model(),
            gradients,
            (x, y),
            rule=ph.rules.Adam(lr=0.005),
            epochs=30,
            batch_size=32,
            validate=validate,
        )
    print(f"accuracy {result.history[-1]['accuracy']:.4f} on {len(y_test)} digits that it has not seen")


if __name__ == "__main__":
    main()
