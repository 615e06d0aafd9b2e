import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import paramhub as ph

rows = [f"{int(i % 3 == 0 or i > 150)},{['Oslo', 'Rome', 'Lima'][i % 3]},{i * 1.25}" for i in range(200)]
Path("shop.csv").write_text("\n".join(["bought,city,price", *rows]))
Path("new.csv").write_text("city,price\nRome,199.5\n")
paramhub = [sys.executable, "-m", "paramhub"]
subprocess.run([*paramhub, "train", "shop.csv", "--label", "bought", "--epochs", "5", "--out", "shop"], check=True)

tables, target = ph.load("shop"), json.loads(Path("shop/model.json").read_text())["target"]
ids = np.array([ph.hash_ids("Rome", namespace="city"), ph.hash_ids("", namespace="price")])
centre, scale = tables["scaling"].pull(ids, missing="zeros").T
x = np.clip((np.array([1, 199.5]) - centre) / np.where(scale > 0, scale, 1), -10, 10)
w = tables["weights"].pull(ids, missing="zeros")[:, 0]
vx = tables["factors"].pull(ids, missing="zeros") * x[:, None]
score = tables["weights"].pull([0])[0, 0] + w @ x + (np.sum(vx.sum(axis=0) ** 2) - np.sum(vx**2)) / 2
probability = 1 / (1 + np.exp(-(target["centre"] + target["scale"] * score)))

assert np.isclose(probability, float(subprocess.check_output([*paramhub, "predict", "shop", "new.csv"])))
