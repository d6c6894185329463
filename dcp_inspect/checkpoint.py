"""The handle that users hold, and the functions that open one. Each calls one feature.

Most imports are inside the methods, so that opening loads neither torch nor matplotlib.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from dcp_inspect import mention
from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.layout import Layout
from dcp_inspect.catalog.plots import PlotKind
from dcp_inspect.catalog.summary import Summary
from dcp_inspect.errors import UsageError
from dcp_inspect.export.options import ExportOptions, takes_fields_of
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.locate import find_folder, open_index
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.geometry.placements import PlacementsSpec
from dcp_inspect.hints import (
    Axes,
    DataFrame,
    DefaultLoadPlanner,
    Figure,
    StorageReader,
    deferred,
)
from dcp_inspect.holdings.job import SimulatedRanks
from dcp_inspect.keys.selecting import Keys, Rename, nest, select
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import LocalStore, Store
from dcp_inspect.values.reader import Reader, StoredTensor
from dcp_inspect.wording import quoted

if TYPE_CHECKING:
    from dcp_inspect.catalog.load_plan.report import LoadPlan
    from dcp_inspect.check.report import CheckReport
    from dcp_inspect.compare.diff import Diff
    from dcp_inspect.compare.stats import StatsReport
    from dcp_inspect.export.report import ExportReport
    from dcp_inspect.preflight.report import PreflightReport
    from dcp_inspect.runs.history import History
    from dcp_inspect.runs.newest import Newest
    from dcp_inspect.runs.scan import Scan
    from dcp_inspect.viewer.content import ViewerContent
    from dcp_inspect.viewer.explorer import Viewer
    from dcp_inspect.viewer.page_report import PageReport
else:
    CheckReport = deferred("dcp_inspect", "CheckReport")
    Diff = deferred("dcp_inspect", "Diff")
    ExportReport = deferred("dcp_inspect", "ExportReport")
    History = deferred("dcp_inspect", "History")
    LoadPlan = deferred("dcp_inspect", "LoadPlan")
    PageReport = deferred("dcp_inspect.viewer.page_report", "PageReport")
    PreflightReport = deferred("dcp_inspect", "PreflightReport")
    Scan = deferred("dcp_inspect", "Scan")
    Newest = deferred("dcp_inspect.runs.newest", "Newest")
    StatsReport = deferred("dcp_inspect.compare.stats", "StatsReport")
    Viewer = deferred("dcp_inspect", "Viewer")

SAMPLE_FOLDER = Path(__file__).parent / "sample_checkpoint"


class Checkpoint:
    """An open checkpoint; get one from `open`. Properties use only the metadata.

    ckpt = di.open("runs/step_1000")
    ckpt.tensors
    ckpt["model.embed.weight"][10:20, ::2]  # holds only this slice in memory
    """

    def __init__(
        self, store: Store, index: Index, mesh: MeshSpec | None = None, reader: Reader | None = None
    ) -> None:
        self._store, self._index = store, index
        self._reader = reader or Reader(store, index)
        self._inventory = Inventory(index, mesh, self._reader)
        if mesh is not None:
            self._inventory.layouts  # noqa: B018 - a mesh that does not fit is refused at once

    @property
    def path(self) -> str:
        """The checkpoint's folder, or its file: an absolute path, or a URL without credentials."""
        entry = self._index.entry
        return (self._store.child(entry) if entry else self._store).location

    @property
    def label(self) -> str:
        """What messages and reports call it: the path as it was given, without credentials."""
        return self._reader.label

    @property
    def world_size(self) -> int | None:
        """How many ranks saved, going by the file names. None if those hold no ranks."""
        return self._index.world_size

    @property
    def tensors(self) -> DataFrame:
        """A row for each tensor, with its likeliest mesh and placements and their evidence."""
        return self._inventory.tensors()

    @property
    def shards(self) -> DataFrame:
        """A row for each stored chunk: its writing rank, its box and where its bytes are."""
        return self._inventory.shards()

    @property
    def objects(self) -> DataFrame:
        """A row for each stored item that is not a tensor."""
        return self._inventory.objects()

    @property
    def files(self) -> DataFrame:
        """A row for each file that is in the folder, or should be."""
        return self._inventory.files()

    @property
    def ranks(self) -> DataFrame:
        """A row for each rank, with the items and bytes that it wrote."""
        return self._inventory.ranks()

    @property
    def side_files(self) -> tuple[str, ...]:
        """The other files in the folder, such as `common.pt`. `read` decodes them."""
        return self._reader.side_files()

    @property
    def unproven_keys(self) -> tuple[str, ...]:
        """After `recover`, the keys that read only with `keep_unproven=True`."""
        return tuple(self._index.recovery.unproven) if self._index.recovery else ()

    def keys(self, keys: Keys = None) -> list[str]:
        """The flat keys of tensors and objects, in the order in which they were saved.

            ckpt.keys("model.layers.0.*")

        Args:
            keys: Which to list: a key, a glob, a compiled regex, or a list of these. A regex may
                match anywhere in a key. An exact key matches itself, even with `[` or `*` in it.
                A pattern that matches nothing is an error.
        """
        return select(self._index.keys, keys)

    def is_tensor(self, key: str) -> bool:
        """Whether a key is a tensor's, and not an object's or unknown. Nothing is read.

            [key for key in ckpt if ckpt.is_tensor(key)]

        Args:
            key: A flat key.
        """
        return key in self and key in self._index.tensors

    def summary(self) -> Summary:
        """What the checkpoint is, which is also what it prints. `.to_dict()` gives the facts."""
        return Summary(self._reader, self._inventory)

    def layout(self, key: str) -> Layout:
        """The meshes and placements that explain a tensor's chunks, and who holds which box.

            ckpt.layout("model.embed.weight").candidates

        Args:
            key: A tensor's flat key.
        """
        return Layout(key, self._inventory.layouts[key])

    def read(self, key: str, *, rank: int | None = None, raw: bool = False) -> Any:
        """A whole tensor on the CPU, a decoded object, or a side file. Checksums are verified.

            ckpt.read("model.norm.weight")
            ckpt.read("common.pt")["args"]

        Args:
            key: A flat key, or a name in `side_files`. Of side files, JSON, `torch.save` files
                and pickles are decoded. Other text is a `str`, and the rest is `bytes`.
            rank: Whose copy to take where a rank-local save's copies differ.
            raw: Give an object's or a side file's bytes undecoded.
        """
        if key not in self and key in self.side_files:
            return self._reader.side_file(key, raw)
        return self._reader.stored_bytes(key, rank) if raw else self._reader.read([key], rank)[key]

    def get_slice(self, key: str, *, verify: bool = True) -> StoredTensor:
        """A tensor to slice, as `ckpt[key]` gives, with a choice about its checksums.

            ckpt.get_slice("model.embed.weight", verify=False)[1000]

        Args:
            key: A tensor's flat key.
            verify: Stream through each shard that a slice touches, once for this open checkpoint,
                to verify it. Otherwise a slice reads only its bytes, and may hold a flipped bit.
        """
        return StoredTensor(self._reader, key, verify)

    def state_dict(
        self, keys: Keys = None, *, flat: bool = False, rank: int | None = None, lazy: bool = False
    ) -> dict[str, Any]:
        """The tensors and objects as a dict, nested as it was saved.

            state = ckpt.state_dict(lazy=True, flat=True)
            state["qkv"] = torch.cat([state.pop(key) for key in "qkv"])
            di.open(state).export("edited", format="dcp")

        Args:
            keys: What to take: globs, keys or compiled regexes.
            flat: Give one level, by flat key.
            rank: Whose copy to take where a rank-local save's copies differ.
            lazy: Read no tensor yet. Torch's operations on them are recorded, and run piece by
                piece when `di.open` of the edited dict is read or exported.
        """
        chosen = select([*self._index.keys, *self._index.lost_keys], keys)
        if lazy:
            from dcp_inspect.values.lazy.state import lazy_values

            values = lazy_values(self._reader, chosen, rank)
        else:
            values = self._reader.read(chosen, rank)
        return values if flat else nest(values, self._index.paths)

    def storage_reader(
        self, *, verify: bool = True, trust: bool = False, own_copies: bool = False
    ) -> StorageReader:
        """A reader with which `dcp.load` takes this checkpoint onto any mesh, whatever its kind.

            dcp.load(target, storage_reader=ckpt.storage_reader())

        Damage, a hole or an overlap raises on all ranks. Nothing in the checkpoint is run.

        Args:
            verify: Read each item that is touched to its end, for its CRC. Otherwise a rank reads
                only the bytes that it needs.
            trust: Let torch unpickle objects as they are stored. Otherwise one that needs a class
                of another library is refused.
            own_copies: Give each rank the copy that the rank of its number stored. Otherwise
                copies that differ, as RNG states in a rank-local save do, are an error.
        """
        from dcp_inspect.values.storage_reader import VerifyingReader

        self._reader.require_values()
        return VerifyingReader(self._reader, verify, trust, own_copies)

    def plot(
        self,
        key: str | None = None,
        *,
        kind: PlotKind | None = None,
        ax: Axes | None = None,
        candidate: int | None = None,
        dims: Sequence[int] | int | None = None,
        depth: int | None = None,
        file: str | None = None,
        stat: str | None = None,
        stats: DataFrame | None = None,
    ) -> Figure:
        """A matplotlib figure of the checkpoint. Only the kind "stats" reads tensors.

            ckpt.plot("model.embed.weight")  # its shards beside the device mesh
            ckpt.plot()  # the mesh, with each rank's bytes
            ckpt.plot("*.exp_avg_sq", stat="max")

        Args:
            key: The tensor to draw or, for "file", to outline. For "modules" and "stats", a glob.
            kind: "layout" (the default with a key) is a tensor's shards beside the mesh. "mesh"
                (the default without) shows each rank's bytes, or the holders of `key`. "ranks"
                is each rank's bytes by role, "modules" the bytes of each module, "file" a file's
                byte map, and "stats" a statistic by layer. The last four options imply a kind.
            ax: The axes to draw in. "layout" then draws the shards alone.
            candidate: For "layout" and "mesh", a position in `layout(key).candidates`.
            dims: For "layout", the dimensions down and across; by default the two with the most
                cuts. Cuts in the others make panels, of which the first 12 are drawn.
            depth: For "modules", how many dotted parts of a key name its module.
            file: For "file"; by default the first data file, or the first that holds `key`.
            stat: For "stats": "norm" (the default), "min", "max", "mean", "std", "nan", "inf",
                "zeros" or "denormals".
            stats: A frame from `stats()` to draw. Without it the model's tensors are read.
        """
        from dcp_inspect.catalog.plots.choice import plot

        options = {"key": key, "candidate": candidate, "dims": dims, "depth": depth, "file": file}
        return plot(self._reader, self._inventory, kind, ax, **options, stat=stat, stats=stats)

    def explore(
        self,
        key: str | None = None,
        *,
        rank: int | None = None,
        shard: int | None = None,
        candidate: int = 0,
        dims: Sequence[int] | int | None = None,
        color: str | int | None = None,
        search: str = "",
        against: CheckpointLike | None = None,
        deep: bool = False,
        scan: bool | None = None,
        only_marked: bool = False,
    ) -> Viewer:
        """The mesh viewer: a searchable tree of keys beside the mesh and the chosen tensor.

            ckpt.explore()
            ckpt.explore(against="run/step_900")  # opens on the largest difference
            ckpt.explore(color="nan")  # opens on the worst NaN or Inf

        Args:
            key: What it opens on; by default the worst fault, or else what shows the mesh best.
            rank: The rank to light up.
            shard: The shard to choose, counted in the order of offsets.
            candidate: A position in `layout(key).candidates`.
            dims: The tensor's dimensions down and across.
            color: "rank", "bytes", "findings", "nan", "diff", or a mesh dimension's name or number.
            search: Fills the search box.
            against: Another checkpoint, of any sharding, to show differences from.
            deep: Verify every item first.
            scan: First read every key for NaN, Inf and differences. By default it does so for
                `against` or `color="nan"`, unless a `key` is given.
            only_marked: Hide the keys that have no mark.
        """
        from dcp_inspect.viewer.explorer import Viewer

        content = self._viewed(against, deep)
        asks_where = key is None and (against is not None or color == "nan")
        first = content.faults.measures if (asks_where if scan is None else scan) else ()
        choices: dict[str, Any] = {
            "rank": rank,
            "shard": shard,
            "candidate": candidate,
            "dims": dims,
        }
        choices |= {"search": search, "only_marked": only_marked}
        return Viewer(content, content.opening(key, color, first, **choices))

    def to_html(
        self,
        path: PathLike,
        *,
        key: str | None = None,
        deep: bool = False,
        values: bool = False,
        against: CheckpointLike | None = None,
    ) -> Path:
        """Write one page with the verdict, the viewer and the summary, and return its path.

        The page needs no kernel or network. `path` is a local file, and `key` what the viewer opens
        on. `deep` verifies every item. `values` judges all values, and adds those of objects.
        `against` is another checkpoint to compare every key with.

        >>> ckpt.to_html("report.html", values=True)
        """
        from dcp_inspect.viewer.html_page import write_page

        return write_page(self._viewed(against, deep), path, key, values)

    def write_report(
        self,
        path: PathLike,
        *,
        key: str | None = None,
        deep: bool = False,
        values: bool = False,
        against: CheckpointLike | None = None,
    ) -> PageReport:
        """Write the page of `to_html`, and give its findings as a report, with `.verdict`.

            assert ckpt.write_report("report.html", deep=True).ok

        Args:
            path, key, deep, values, against: As for `to_html`.
        """
        from dcp_inspect.viewer.html_page import write_page
        from dcp_inspect.viewer.page_report import PageReport

        content = self._viewed(against, deep)
        written = write_page(content, path, key, values)
        return PageReport(written, content.faults)

    def _viewed(self, against: CheckpointLike | None, deep: bool) -> ViewerContent:
        from dcp_inspect.viewer.content import ViewerContent

        other = None if against is None else as_checkpoint(against)._reader
        return ViewerContent(self._reader, self._inventory, other, deep)

    def check(self, deep: bool = False, *, executor: Executor | None = None) -> CheckReport:
        """Look for damage in the metadata and the file listing.

        `deep` also reads every item, verifies its structure and its CRC, and fails for values
        that training cannot go on from, such as NaN in a weight. `executor` runs those reads, in
        place of a few threads.

        >>> report = ckpt.check(deep=True)
        >>> ckpt.state_dict(report.intact_keys)
        """
        from dcp_inspect.check.report import check

        return check(self._reader, deep, executor)

    def seal(
        self,
        *,
        overwrite: bool = False,
        raise_on_damage: bool = True,
        executor: Executor | None = None,
    ) -> CheckReport:
        """Check deeply and record checksums in a sidecar file, so that a later swap is provable.

            di.open("run/step-100").seal()

        Args:
            overwrite: Replace a seal that the files do not match.
            raise_on_damage: A damaged checkpoint is never sealed. False gives the report of its
                damage, in place of an error.
            executor: Runs the reads, in place of a few threads.
        """
        from dcp_inspect.check.report import seal, seal_if_sound

        self._reader.require_values()
        if raise_on_damage:
            report = seal(self._reader, overwrite, executor)
        else:
            report = seal_if_sound(self._reader, overwrite, executor)
        self._reader.forget_seal()
        return report

    def stats(
        self,
        keys: Keys = None,
        by: Literal["tensor", "shard"] = "tensor",
        *,
        executor: Executor | None = None,
    ) -> DataFrame:
        """A frame of min, max, mean, std, norm and counts of odd values, each row with a status.

        `keys` selects tensors by globs or compiled regexes. `by` says whether a row is a tensor or
        a stored shard. `executor` runs the reads, by default on a few threads. Values are streamed.

            stats = ckpt.stats("model.*")
            stats[stats["status"] != "ok"]
        """
        from dcp_inspect.compare.stats import stats

        self._reader.require_values()
        return stats(self._reader, keys, by, executor)

    def stats_report(
        self,
        keys: Keys = None,
        by: Literal["tensor", "shard"] = "tensor",
        *,
        executor: Executor | None = None,
    ) -> StatsReport:
        """The frame of `stats` as `.stats`, with a verdict: `.ok`, and the keys in `.faults`.

            assert ckpt.stats_report().ok

        NaN and Inf are faults only in training state, and not in a mask or a metric.

        Args:
            keys, by, executor: As for `stats`.
        """
        from dcp_inspect.compare.stats import stats_report

        return stats_report(self._reader, keys, by, executor)

    def preflight(
        self,
        state_dict: Any,
        *,
        rename: Rename = None,
        planner: DefaultLoadPlanner | None = None,
        storage_reader: StorageReader | bool = False,
        made_from: Any = (),
    ) -> PreflightReport:
        """Predict `dcp.load(state_dict, planner=planner)`, without loading or changing anything.

            report = ckpt.preflight({"model": model, "optim": optimizer})

        Args:
            state_dict: What you would load into, real or on the meta device. Or a job from
                `simulate`, for all of whose ranks the report then speaks.
            rename: A mapping or function from saved keys to the target's. The report is then about
                a load with `RenamingPlanner(rename)`.
            planner: The `DefaultLoadPlanner` that you will load with.
            storage_reader: What `storage_reader()` gave, or True for its defaults, if you will
                load with that and not with torch's reader.
            made_from: The modules and optimizers whose state dicts are in `state_dict`, such as
                `[model, optimizer]`. Those that are in it themselves are seen anyway.
        """
        from dcp_inspect.preflight.report import preflight

        return preflight(self._reader, state_dict, rename, planner, storage_reader, made_from)

    def plan_load(
        self,
        mesh: MeshSpec | SimulatedRanks,
        placements: PlacementsSpec | None = None,
        *,
        keys: Keys = None,
    ) -> LoadPlan:
        """What each rank of another mesh would need and read. It uses the metadata alone.

            plan = ckpt.plan_load(di.simulate(build, {"dp": 64, "tp": 8}))
            plan = ckpt.plan_load({"dp": 64}, {"*.wo.*": "Shard(1)", "*": "Shard(0)"})
            plan.groupby("rank").bytes_read.sum()

        Args:
            mesh: A job from `simulate`, which needs no placements. Or the loading mesh, in any
                form that `open` takes.
            placements: One list for all tensors, or a mapping from keys, globs and regexes to
                lists. A list has a placement for each mesh dimension, as torch's object or as
                text. On a named mesh, `{"tp": "Shard(1)"}` replicates along the others.
                An exact key wins, then the first pattern that matches; "*" always comes last.
                Every tensor of the plan, except a scalar, must be matched. One that lacks the
                sharded dimension, such as an optimizer's `step`, is replicated. It is an error if
                a pattern matches no tensor, or only such tensors.
            keys: The tensors to plan: globs, keys or compiled regexes.
        """
        from dcp_inspect.catalog.load_plan.report import plan_load

        return plan_load(self._index, mesh, placements, keys=keys)

    @takes_fields_of(ExportOptions)
    def export(self, options: ExportOptions) -> ExportReport:
        """Write a copy, or a part of one. It streams, and appears whole or not at all.

            ckpt.export("weights.safetensors", keys="model.*", dtype="bfloat16")
            ckpt.export("hf", like="base_model")
            ckpt.export("rescued", format="dcp", salvage=True)

        Args:
            dest: A new file or folder, on a disk or at an fsspec URL.
            format: "safetensors" is one file if `dest` ends in .safetensors, and else a folder.
                "torch" is one `torch.save` file, and "dcp" a standard checkpoint. The default is
                "torch" if `dest` ends in .pt, .pth or .ckpt, and else "safetensors".
            keys: What to take: globs, keys or compiled regexes.
            rename: A mapping from keys to new keys, such as `preflight(...).rename`, or a function.
            dtype: Cast floating tensors to this: float64, float32, bfloat16, float16, or a kind of
                float8_e4m3 or float8_e5m2. Values are rounded as by `Tensor.to`, with no scaling.
            like: A Hugging Face model's folder. Write that model's weights, with its configuration
                and tokenizer, as a folder that `from_pretrained` loads.
            exclude: What to leave out of `keys`.
            replace: New values, by their keys in this checkpoint: a tensor of the same shape for a
                tensor, and a plain value, such as a learning rate, for an object.
            salvage: Leave out and list the keys that are damaged. Otherwise damage is an error.
            rank: Whose copy to take where a rank-local save's copies differ.
            max_shard_size: Of each file in a safetensors folder: bytes, or text such as "2GB". The
                default is 5 GB.
            mesh: Cut a "dcp" export as a job on this mesh would save it. A job from `simulate`
                needs no placements.
            placements: For `mesh`, as `plan_load` takes them. Patterns match the new keys. A
                tensor that none matches is stored whole.
            weights_only: Keep a "torch" export to what `torch.load` opens by default. Other
                objects are then carried as bytes.
            allow_code: Export objects that run commands or touch files when torch loads them. By
                default a "dcp" export refuses them, and so does one without `weights_only`.
            sync: Wait for the disk. False returns sooner, but a power cut soon after may then
                leave files with wrong contents.
            executor: Runs the copying. Its workers must mount `dest`'s disk at the same path.
            storage_options: For a `dest` that is a URL. The default is the source's, if that has
                the same protocol.
        """
        from dcp_inspect.export.run import export

        self._reader.require_values()
        return export(self._reader, options)

    def __getitem__(self, key: str) -> Any:
        """A tensor to slice, as in `ckpt[key][10:20]`, or else what `read` gives."""
        return StoredTensor(self._reader, key) if self.is_tensor(key) else self.read(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and (key in self._index.tensors or key in self._index.objects)

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.keys)

    def _ipython_key_completions_(self) -> list[str]:
        return self.keys()

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


CheckpointLike: TypeAlias = Checkpoint | PathLike | Mapping[str, Any]


def open(
    path: PathLike | Mapping[str, Any],
    mesh: MeshSpec | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Read a checkpoint's metadata. Nothing in it is executed, and nothing is written.

        ckpt = di.open("runs/step_1000")
        live = di.open({"model": model.state_dict()})

    Args:
        path: Its folder, a file in it, a folder with just one checkpoint below, or an fsspec URL.
            A `torch.save` file. `~`, `$VARIABLES` and quotes around it are understood. Or a state
            dict, lazy or in memory, which is flattened as `dcp.save` would.
        mesh: The mesh of the whole job that saved it, if you know it. Give named sizes, outermost
            first (`{"dp": 2, "tp": 4}`, `"dp=2,tp=4"`), sizes (`(2, 4)`, `"2x4"`, `8`), a
            `DeviceMesh`, or ranks: `[[3, 1], [0, 2]]`, a range, an array or a tensor. A flat list
            means ranks only if it holds a 0. Ranks can have names: `(ranks, ("dp", "tp"))`.
        storage_options: For fsspec, such as `{"profile": "training"}` for S3.
    """
    if isinstance(path, Mapping):
        from dcp_inspect.values.lazy.state import read_state

        reader = read_state(path)
        return Checkpoint(reader.store, reader.index, mesh, reader)
    return Checkpoint(*open_index(path, storage_options), mesh)


def recover(
    path: PathLike,
    like: Checkpoint | PathLike | None = None,
    *,
    keep_unproven: bool = False,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a save that died before its metadata was written. Nothing is written.

        ckpt = di.recover("run/step_200")
        ckpt.check(deep=True)  # the evidence, and what is lost or unproven
        ckpt.export("run/step_200_recovered", format="dcp", salvage=True)

    Args:
        path: The save's folder or URL. One that has its metadata is simply opened, unless a later
            save was killed over it. That later save is then recovered if `SealingWriter` made it.
            Otherwise the files are a mix of two steps, which is an error.
        like: Another save of the same job, which says in what order the items lie. The default is
            the nearest sound step beside `path`. A complete `.metadata.tmp` needs none, and nor
            does a save by `SealingWriter`.
        keep_unproven: Also read the keys that nothing proves to be in their old places. That is
            safe if the code did not change between the two saves. By default they are withheld.
        executor: Runs the reading.
        storage_options: For fsspec.
    """
    from dcp_inspect.check.recovery import rebuild
    from dcp_inspect.runs.neighbours import nearest_sound

    store, listing, _ = find_folder(path, storage_options)
    index = rebuild.own_index(store, listing.files)
    if index is None:
        other = (
            nearest_sound(store) if like is None else as_checkpoint(like, storage_options)._reader
        )
        index = rebuild.index_like(store, listing.files, other, keep_unproven, executor)
    return Checkpoint(store, index)


def sample(*, mesh: MeshSpec | None = None) -> Checkpoint:
    """A small transformer with AdamW state, saved by 8 ranks: FSDP2 (4) × tensor parallel (2).

        ckpt = di.sample(mesh={"dp": 4, "tp": 2})

    Args:
        mesh: Declares the mesh, as in `open`. Without it the layouts are inferred.
    """
    _, index = open_index(SAMPLE_FOLDER)
    return Checkpoint(LocalStore(str(SAMPLE_FOLDER), "sample"), index, mesh)


def as_checkpoint(
    source: CheckpointLike, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open(source, None, storage_options)


def diff(
    a: CheckpointLike,
    b: CheckpointLike,
    rtol: float = 0,
    atol: float = 0,
    *,
    keys: Keys = None,
    rename: Rename = None,
    metadata_only: bool = False,
    check_dtype: bool = True,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Diff:
    """Compare two checkpoints of any layouts and formats, without assembling a whole tensor.

    `a` and `b` are open checkpoints, paths or URLs, which are opened with `storage_options`.
    `rtol` and `atol` are the relative and the absolute tolerance, so by default there is none.
    Values match if `|a - b| <= atol + rtol * |b|`, or if both are NaN. An infinity matches only
    itself, and -0.0 matches 0.0. `rename`, a mapping or a function, turns a's keys into b's, and
    `keys` selects by a key's name in either. `metadata_only` reads no values, so no key is `equal`.
    With `check_dtype=False`, matching values of another dtype are `equal`. `executor` runs the
    reads, by default on a few threads.

        di.diff("run/step-100", "converted", rtol=1e-3, keys="model.*").equal
    """
    from dcp_inspect.compare.delta import Tolerance
    from dcp_inspect.compare.diff import Diff
    from dcp_inspect.compare.pairing import Comparison

    for name, bound in (("rtol", rtol), ("atol", atol)):
        if not isinstance(bound, Real) or not 0 <= bound < float("inf"):
            raise UsageError(
                f"{mention.given(name)} is a finite number from 0 up, not {quoted(bound)}."
            )
    first, second = as_checkpoint(a, storage_options), as_checkpoint(b, storage_options)
    if not metadata_only:
        first._reader.require_values()
        second._reader.require_values()
    tolerance = Tolerance(float(rtol), float(atol))
    comparison = Comparison(
        first._reader, second._reader, tolerance, metadata_only, check_dtype, executor
    )
    return Diff(comparison, comparison.run(keys, rename))


def scan(
    run_dir: PathLike,
    *,
    deep: bool = False,
    strict: bool = False,
    keys: Keys = None,
    stats: str | Iterable[str] | None = None,
    exclude: Keys = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Scan:
    """A DataFrame of the checkpoints below a folder or URL in step order, with `.newest_sound`.

        di.scan("checkpoints").newest_sound
        di.scan("checkpoints", keys="model.*", stats=["norm", "max"]).stats

    Steps are read in full and held against those before them, from the newest back to the first
    that training can go on from. Older ones get the quick check.

    Args:
        run_dir: The folder or URL that a run saves into, or a single checkpoint.
        deep: Also verify the bytes of the older steps.
        strict: Judge every step in full.
        keys: Tensors to follow across all steps, and to judge in each.
        stats: The columns of `Checkpoint.stats` to follow. Either this or `keys` is enough.
        exclude: Keys that training does not need, as globs or compiled regexes. Neither their
            values nor their absence can make a step unsound.
        executor: Runs the reads, in place of a few threads.
        storage_options: For fsspec.
    """
    from dcp_inspect.runs.scan import scan

    return scan(store_at(run_dir, storage_options), deep, strict, keys, stats, exclude, executor)


def newest_sound(
    run_dir: PathLike,
    *,
    keys: Keys = None,
    exclude: Keys = None,
    allow_empty: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Newest:
    """The step that `scan` would name, without a look at older ones. Nothing is loaded.

        found = di.newest_sound("checkpoints", allow_empty=True)
        assert found.path or found.is_empty, found.skipped  # or else the job would start over
        trainer.fit(model, ckpt_path=found.path)

    `.path` is None if no step is sound. `.skipped` has the name of each newer step, with the
    reason, and `.warnings` the same for what is odd about the chosen one.

    Args:
        run_dir, keys, exclude, storage_options: As for `scan`.
        allow_empty: If the run has not saved yet, set `.is_empty`. Otherwise that is an error.
    """
    from dcp_inspect.runs.newest import newest_sound

    return newest_sound(store_at(run_dir, storage_options), keys, exclude, allow_empty)


def history(
    run_dir: PathLike,
    keys: Keys = None,
    *,
    exclude: Keys = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> History:
    """How every floating tensor and plain number moved over a run, and what moved first.

    `run_dir` is the folder or URL that a run saves into. `keys` chooses the tensors, by globs or
    compiled regexes; plain numbers are always followed. Keys in `exclude` cannot make a step
    unsound. Each step is streamed about twice, on a few threads or on `executor`.
    `storage_options` go to fsspec.

    >>> history = di.history("checkpoints")
    >>> history.anomalies.head()
    """
    from dcp_inspect.runs.history import History

    return History(store_at(run_dir, storage_options), keys, exclude, executor)
