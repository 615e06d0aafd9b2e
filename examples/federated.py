"""Federated averaging over sites whose data differ. The servers learn only the mean of the sites' models.

    python examples/federated.py

It uses scikit-learn's handwritten digits. Each site has mostly two or three of the ten, and sites differ in size.
"""

import argparse
import functools

import numpy as np

import paramhub as ph


def gradients(model, pixels, digits):
    """Of a softmax classifier's mean loss."""
    errors = np.exp((scores := pixels @ model["weights"] + model["bias"]) - scores.max(1, keepdims=True))
    errors = (errors / errors.sum(1, keepdims=True) - np.eye(10)[digits]) / len(digits)
    return {"weights": pixels.T @ errors, "bias": errors.sum(0)}


def load_site(pixels, digits, rank, size):
    """A real site would read its own files here. Nine in ten images of a digit are at one site."""
    random = np.random.default_rng(0)
    sites = np.where(random.random(len(digits)) < 0.9, digits % size, random.integers(size, size=len(digits)))
    return pixels[sites == rank], digits[sites == rank]


def main():
    from sklearn.datasets import load_digits

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--plain", action="store_true", help="send the models unmasked, to compare")
    args = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    pixels, for_test = pixels / 16, np.arange(len(digits)) % 5 == 0
    with ph.Cluster(workers=args.sites) as cluster:
        model = ph.fit(
            cluster,
            {"weights": np.zeros((64, 10)), "bias": np.zeros(10)},
            gradients,
            functools.partial(load_site, pixels[~for_test], digits[~for_test]),
            rule=ph.rules.SGD(lr=0.5),
            epochs=args.rounds,
            batch_size=32,
            local_steps="epoch",
            average=True,
            partition="random",
            secure=not args.plain,
        ).model
    guesses = (pixels[for_test] @ model["weights"] + model["bias"]).argmax(1)
    print(f"accuracy {np.mean(guesses == digits[for_test]):.4f}")


if __name__ == "__main__":
    main()
