"""A folder that real Lightning saved, exported to one file that real Lightning loads."""

import argparse
import shutil

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import dcp_inspect as di
from tests import corpus

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}
BATCHES = list(torch.linspace(-1, 1, 24).reshape(2, 3, 4))


class Regressor(lightning.LightningModule):
    def __init__(self, width, adam):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2))

    def configure_model(self):
        if getattr(self, "device_mesh", None):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        kind = torch.optim.Adam if self.hparams.adam else torch.optim.SGD
        optimizer = kind(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def fit(model, epochs, ckpt_path=None, **options):
    trainer = lightning.Trainer(max_epochs=epochs, **QUIET, **options)
    trainer.fit(model, torch.utils.data.DataLoader(BATCHES, None), ckpt_path=ckpt_path)
    return trainer


def train_sharded(folder):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    for adam in (True, False):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        options = {"strategy": strategy, "devices": 2, "plugins": [TorchElasticEnvironment()]}
        trainer = fit(Regressor(6, adam), 1, use_distributed_sampler=False, **options)
        trainer.save_checkpoint(folder / f"adam={adam}.ckpt")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    di.launch(train_sharded, 2, (folder,), timeout=600, device="cpu")
    return folder


def assert_has_weights_after(epochs, model, adam=True):
    expected = Regressor(6, adam)
    fit(expected, epochs)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("adam", [True, False])
def test_the_file_loads_and_resumes(adam, saves, tmp_path):
    report = di.open(saves / f"adam={adam}.ckpt").export(tmp_path / "one.ckpt")
    assert report.findings.empty and report.left_out.empty
    assert_has_weights_after(1, Regressor.load_from_checkpoint(report.path), adam)
    assert set(report.keys.new_key) <= set(di.open(report.path))

    model = Regressor(6, adam)
    assert fit(model, 3, report.path).global_step == 6
    assert_has_weights_after(3, model, adam)


def test_the_fsdp_strategys_name_for_the_weights(saves, tmp_path):
    """That strategy needs a GPU. It saves the same, with the weights under "model"."""
    source = saves / "adam=True.ckpt"
    di.open(source).export(
        tmp_path / "fsdp", "dcp", rename=lambda key: key.replace("state_dict.", "model.")
    )
    shutil.copy(source / "meta.pt", tmp_path / "fsdp")
    path = di.open(tmp_path / "fsdp").export(tmp_path / "one.ckpt", keys="model.*").path
    assert_has_weights_after(1, Regressor.load_from_checkpoint(path))


def test_an_edit_is_still_lightnings(saves, tmp_path):
    state = di.open(saves / "adam=True.ckpt").state_dict(lazy=True)
    state["state_dict"]["net.0.bias"] *= 0
    path = di.open(state).export(tmp_path / "one.ckpt").path
    assert not Regressor.load_from_checkpoint(path).net[0].bias.any()


def test_bare_weights_stay_bare(saves, tmp_path):
    report = di.open(saves / "adam=True.ckpt").export(
        tmp_path / "net.pt", keys="state_dict.*", rename=lambda key: key.partition(".")[2]
    )
    Regressor(6, True).load_state_dict(torch.load(report.path))


def test_hyperparameters_of_a_foreign_class_need_trust(saves, tmp_path):
    folder = shutil.copytree(saves / "adam=True.ckpt", tmp_path / "source")
    meta = torch.load(folder / "meta.pt") | {"own": argparse.Namespace(best=torch.ones(2))}
    torch.save(meta, folder / "meta.pt")
    with pytest.raises(ValueError, match="weights_only=False"):
        di.open(folder).export(tmp_path / "one.ckpt")
    report = di.open(folder).export(tmp_path / "one.ckpt", weights_only=False)
    assert list(report.findings.code) == ["object-needs-trust"]
    assert torch.load(report.path, weights_only=False)["own"].best.tolist() == [1, 1]
    assert_has_weights_after(1, Regressor.load_from_checkpoint(report.path, weights_only=False))


def test_a_damaged_meta_file_is_damage(saves, tmp_path):
    folder = shutil.copytree(saves / "adam=True.ckpt", tmp_path / "source")
    data = (folder / "meta.pt").read_bytes()
    (folder / "meta.pt").write_bytes(data.replace(b"global_step", b"global_stop"))
    with pytest.raises(di.CheckpointError, match=r"meta\.pt"):
        di.open(folder).export(tmp_path / "one.ckpt")
    report = di.open(folder).export(tmp_path / "one.ckpt", salvage=True)
    assert not report.complete and list(report.left_out.key) == ["meta.pt"]


def test_fabrics_entries_keep_their_places(tmp_path):
    folder = corpus.save({"model": {"weight": torch.ones(2)}}, tmp_path / "fabric")
    torch.save({"step": 7}, folder / "meta.pt")
    path = di.open(folder).export(tmp_path / "one.pt").path
    assert repr(torch.load(path)) == repr({"step": 7, "model": {"weight": torch.ones(2)}})
