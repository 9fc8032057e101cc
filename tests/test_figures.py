import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray

import lora_dynamics as ld
from lora_dynamics._command.main import main
from lora_dynamics._figures.table import FIGURES


@pytest.mark.parametrize("name", FIGURES)
def test_quick_figure_can_be_drawn_again_from_its_files(name, tmp_path, capsys):
    assert main(["figures", name, "--quick", "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / name}.png\n"
    assert plt.imread(tmp_path / f"{name}.png").std() > 0

    data = {path.stem: ld.load(path) for path in (tmp_path / name).glob("*.npz")}
    assert all(np.all(result.ok) for result in data.values())
    for path in (tmp_path / name).glob("*.nc"):
        data[path.stem] = xarray.load_dataset(path)
        assert data[path.stem].format_version == 1
    figure = FIGURES[name].draw(data)
    plt.close(figure)
    assert all(ax.has_data() for ax in figure.axes)


def test_list_names_every_figure_and_makes_none(tmp_path, capsys):
    assert main(["figures", "--list", "--out", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(FIGURES)
    assert not any(tmp_path.iterdir())


def test_unknown_name_is_refused_before_any_work(tmp_path, capsys):
    assert main(["figures", "perceptron", "percepton", "--out", str(tmp_path)]) == 2
    complaint = capsys.readouterr().err
    assert "'percepton'" in complaint
    assert "'soft-committee'" in complaint
    assert not any(tmp_path.iterdir())
