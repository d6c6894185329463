"""Which names in a pickle are plain, which are foreign, and which run commands or touch files.

`imports` asks. Any imported code can do harm, so this only tells the known ways from the rest.
"""

from __future__ import annotations

import re
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from functools import lru_cache

_PLAIN = re.compile(
    r"""
    torch\..*
    | builtins\.(object|bool|int|float|complex|str|bytes|bytearray|tuple|list|dict|set|frozenset
                 |range|slice|Ellipsis|getattr)
    | collections\.(OrderedDict|defaultdict|Counter|deque)
    | pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path
    | copyreg\._reconstructor | _codecs\.encode | _io\.BytesIO
    """,
    re.VERBOSE,
)
_HAZARDOUS = re.compile(
    r"""
    # Whole modules, less the few kinds of data in them that _HARMLESS lists.
      (os|posix|nt|subprocess|_posixsubprocess|_winapi|pty|shutil|tempfile|glob|fileinput|mmap
       |sys|runpy|importlib|_imp|zipimport|pkgutil|site|code|codeop|py_compile|compileall|marshal
       |pdb|bdb|profile|cProfile|timeit|trace|doctest|pydoc|idlelib|pip|ensurepip|venv|distutils
       |setuptools|ctypes|_ctypes|cffi|atexit|_thread|linecache|shelve|dbm|sqlite3|_sqlite3|winreg
       |socket|_socket|ssl|ftplib|smtplib|telnetlib|webbrowser|requests|httpx|aiohttp|IPython)\..*
    | builtins\.(eval|exec|execfile|compile|open|file|input|breakpoint|help|__import__|apply
                 |globals|locals|vars|setattr|delattr)
    | _?io\.(open|open_code|FileIO) | codecs\.open | (gzip|bz2|lzma)\.(open|\w+File)
    | (zipfile|tarfile)\.(open|\w+File.*) | logging\.(FileHandler|handlers\..*|config\..*)
    | urllib\.request\..* | http\.(client|server)\..* | asyncio\..*subprocess.*
    | multiprocessing\.(.*\.)?(\w*Process|Pool|spawnv_passfds)(\..*)? | threading\.(Thread|Timer).*
    | pathlib\..*Path\.(open|touch|mkdir|rmdir|unlink|rename|replace|l?chmod|\w*link_to
                        |(read|write)_\w+|copy\w*|move\w*)
    | _?operator\.(attrgetter|methodcaller|call) | inspect\.(currentframe|stack|getattr_static)
    | typing\.(get_type_hints|_eval_type|ForwardRef\._evaluate) | sympy\.(.*\.)?(sympify|parse_expr)
    # Functions that a pickle carries as code, and pickles inside pickles.
    | types\.(CodeType|FunctionType|LambdaType)
    | dill\._dill\._(create_(function|code|filehandle)|import_module|eval_repr)
    | (.*\.)?cloudpickle\.(.*\.)?(_make_function|_make_skel_func|subimport|dynamic_subimport)
    | (_?pickle|cloudpickle|dill|joblib)\.(.*\.)?(_?loads?|dump|_?Unpickler.*)
    | yaml\.(load|unsafe_load|full_load)\w* | pandas\.(.*\.)?(read_\w+|eval)
    | numpy\.(.*\.)?(load|loadtxt|save\w*|fromfile|tofile|memmap|runstring|load_library)
    | numpy\.(f2py|distutils)\..*
    | torch\.((serialization|jit|export|jit\._serialization)\.)?(_legacy_)?_?(load|save)
    | torch\.(hub|package|utils\.(collect_env|cpp_extension|bottleneck)|_inductor\.codecache)\..*
    | torch\..*(from_file|load_library|_load_from_bytes|execWrapper|evaluate_guards_expression)
    | torch\.fx\.graph_module\.(reduce_\w*graph_module|_exec_with_source|_forward_from_src)
    # What any module may have imported, and the attributes that lead from one object to all.
    | .*\.(system|popen|Popen|check_output|check_call|rmtree|import_module)
    | .*\.__(globals|builtins|subclasses|dict|code|getattribute|import|loader)__(\..*)?
    """,
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""
      (os|posix|nt)\.(path\.\w+|\w+_result|terminal_size|fspath|PathLike)
    | subprocess\.(CompletedProcess|\w+Error|TimeoutExpired) | socket\.(AddressFamily|SocketKind)
    | importlib\.(machinery|_bootstrap)\.ModuleSpec | ctypes\.c_\w+
    | requests\.structures\..*
    """,
    re.VERBOSE,
)

STORES_A_FUNCTION = re.compile(
    r"""
      _?functools\.partial | collections\.defaultdict | _?operator\.(attrgetter|methodcaller)
    | types\.(CodeType|FunctionType|LambdaType) | dill\._dill\._create_(function|code)
    | (.*\.)?cloudpickle\.(.*\.)?(_make_function|_make_skel_func|_function_setstate)
    """,
    re.VERBOSE,
)
"""A call of one of these only makes something that can be called later."""

UNPICKLERS = ("torch.storage._load_from_bytes", "pickle.loads", "_pickle.loads")
"""Given bytes, these do what those bytes say. A plain pickle has each tensor inside the first."""


def usual_name(module: str, name: str) -> tuple[str, str]:
    """Protocol 2, which `torch.save` writes, has the names of Python 2."""
    if (module, name) in NAME_MAPPING:
        return NAME_MAPPING[module, name]
    return IMPORT_MAPPING.get(module, module), name


@lru_cache(maxsize=4096)
def is_hazardous(module: str, name: str) -> bool:
    """A dotted `name` can reach any module that `module` has imported, as in `logging.os.mkdir`."""
    parts = name.split(".")
    spellings = [f"{module}.{name}"]
    spellings += [".".join(parts[start:]) for start in range(len(parts) - 1)]
    return any(_HAZARDOUS.fullmatch(one) and not _HARMLESS.fullmatch(one) for one in spellings)


@lru_cache(maxsize=4096)
def is_foreign(module: str, name: str) -> bool:
    """Whether it is neither torch's own nor one of Python's plain values."""
    return not _PLAIN.fullmatch(f"{module}.{name}")
