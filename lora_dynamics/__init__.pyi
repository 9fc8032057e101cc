from ._data.load import load_data as load_data
from ._experiment.entries import FreezeUnits as FreezeUnits
from ._experiment.entries import MaskAdapter as MaskAdapter
from ._experiment.entries import MergeAdapter as MergeAdapter
from ._experiment.entries import Perturb as Perturb
from ._experiment.experiment import Experiment as Experiment
from ._experiment.lora import LoRAParams as LoRAParams
from ._experiment.one_task import committee as committee
from ._experiment.one_task import perceptron as perceptron
from ._experiment.stage import Stage as Stage
from ._solution.simulate import simulate as simulate
from ._solution.simulation import Simulation as Simulation
from ._solution.solution import Solution as Solution
from ._solution.solve import solve as solve
from ._solution.solve import solve_lora as solve_lora
from ._state.draw import Draw as Draw
from ._state.order_parameters import OrderParameters as OrderParameters
from ._state.teachers import Teachers as Teachers
from ._status import Status as Status

__version__: str
