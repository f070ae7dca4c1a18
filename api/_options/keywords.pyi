# tools/keywords writes this file from the declarations beside it.

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from packcall._arguments import StrPath
from packcall._places import Board
from packcall.rpc import Session

class InspectKeywords(TypedDict, total=False):
    layers: bool | None

class DoctorKeywords(TypedDict, total=False):
    force: bool | None
    target: str | None
    self_test: bool | None
    report: StrPath | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None

class RunKeywords(TypedDict, total=False):
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    force: bool | None
    top: int | None
    min_score: float | None
    output: StrPath | None
    draw: StrPath | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None

class BenchKeywords(TypedDict, total=False):
    runs: int | None
    warmup: int | None
    max_secs: float | None
    profile: bool | None
    duration: float | None
    rate: float | None
    streams: int | None
    beside: StrPath | bytes | Iterable[Any] | None
    cpus: int | Iterable[int] | str | None
    tag: str | None
    force: bool | None
    report: StrPath | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None

class EvaluateKeywords(TypedDict, total=False):
    force: bool | None
    report: StrPath | None
    min: Mapping[str, float | str] | Iterable[str] | str | None
    save_predictions: StrPath | None
    allow_skipped: bool | None
    allow_undecided: bool | None
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    limit: int | None
    label_column: str | int | None
    label_offset: int | None
    label_map: StrPath | Mapping[Any, Any] | None
    input: StrPath | Iterable[StrPath] | Mapping[Any, StrPath] | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None

class RecipeKeywords(TypedDict, total=False):
    data: StrPath | None
    limit: int | None
    label_column: str | int | None
    label_offset: int | None
    label_map: StrPath | Mapping[Any, Any] | None
    force: bool | None
    output: StrPath | None
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    input: StrPath | Iterable[StrPath] | Mapping[Any, StrPath] | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None

class CompareOutputsKeywords(TypedDict, total=False):
    tolerance: float | str | None
    min_cosine: float | None
    min_top1: float | str | None
    min_agreement: float | str | None
    allow_skipped: bool | None
    allow_undecided: bool | None
    force: bool | None
    report: StrPath | None
    random: int | None
    seed: int | None
    layers: bool | None
    disagreements: StrPath | None
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None
    on_b: Board | Session | str | None
    board_b: str | None
    target_b: str | None
    delegate_b: StrPath | None
    delegate_option_b: Mapping[str, Any] | Iterable[str] | str | None
    threads_b: int | None
    engine_b: str | None
    signature_b: str | None
    shape_b: Iterable[Any] | str | None
    xnnpack_b: bool | None
    preset_b: str | None
    mean_b: float | Iterable[float] | str | None
    std_b: float | Iterable[float] | str | None
    resize_b: str | None
    crop_b: float | str | None
    filter_b: str | None
    bgr_b: bool | None
    head_b: str | None
    recipe_b: StrPath | None
    like_b: StrPath | None
    raw_b: str | type | Sequence[Any] | None

class CompareTimingsKeywords(TypedDict, total=False):
    fail_slower: float | str | None
    fail_memory: float | str | None
    fail_size: float | str | None
    fail_load: float | str | None
    allow_undecided: bool | None
    force: bool | None
    report: StrPath | None
    max_secs: float | None
    allow_unmatched: bool | None
    cpus: int | Iterable[int] | str | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None
    on_b: Board | Session | str | None
    board_b: str | None
    target_b: str | None
    delegate_b: StrPath | None
    delegate_option_b: Mapping[str, Any] | Iterable[str] | str | None
    threads_b: int | None
    engine_b: str | None
    signature_b: str | None
    shape_b: Iterable[Any] | str | None
    xnnpack_b: bool | None
    preset_b: str | None
    mean_b: float | Iterable[float] | str | None
    std_b: float | Iterable[float] | str | None
    resize_b: str | None
    crop_b: float | str | None
    filter_b: str | None
    bgr_b: bool | None
    head_b: str | None
    recipe_b: StrPath | None
    like_b: StrPath | None
    raw_b: str | type | Sequence[Any] | None

class SweepKeywords(TypedDict, total=False):
    max_latency: float | str | None
    max_memory: float | str | None
    max_size: float | str | None
    min: Mapping[str, float | str] | Iterable[str] | str | None
    baseline: Iterable[str] | str | None
    allow_skipped: bool | None
    allow_undecided: bool | None
    force: bool | None
    report: StrPath | None
    results: StrPath | None
    retry_failed: bool | None
    redo: str | None
    for_: Mapping[str, Any] | Iterable[str] | str | None
    csv: StrPath | None
    retries: int | None
    scheduler: str | None
    data: StrPath | None
    limit: int | None
    label_column: str | int | None
    label_offset: int | None
    label_map: StrPath | Mapping[Any, Any] | None
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    runs: int | None
    warmup: int | None
    max_secs: float | None
    profile: bool | None
    duration: float | None
    rate: float | None
    streams: int | None
    beside: StrPath | bytes | Iterable[Any] | None
    cpus: int | Iterable[int] | str | None
    tag: str | None
    target: str | Iterable[str] | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | Iterable[int] | str | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    input: StrPath | Iterable[StrPath] | Mapping[Any, StrPath] | None
    session_timeout: float | None
    on: Board | Session | str | Iterable[Board | Session | str] | None
    tracker: str | tuple[str, int] | None
    board: str | Iterable[str] | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None
    each_board: bool | None

class QuantizeKeywords(TypedDict, total=False):
    force: bool | None
    report: StrPath | None
    output: StrPath | None
    max_loss: float | str | None
    results: StrPath | None
    allow_skipped: bool | None
    allow_undecided: bool | None
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    limit: int | None
    label_column: str | int | None
    label_offset: int | None
    label_map: StrPath | Mapping[Any, Any] | None
    input: StrPath | Iterable[StrPath] | Mapping[Any, StrPath] | None
    runs: int | None
    warmup: int | None
    max_secs: float | None
    cpus: int | Iterable[int] | str | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    on: Board | Session | str | None
    tracker: str | tuple[str, int] | None
    board: str | None
    priority: int | None
    max_wait: float | None
    wait_for_key: bool | None
    credentials: StrPath | None

class ModelJobKeywords(TypedDict, total=False):
    target: str | None
    delegate: StrPath | None
    delegate_option: Mapping[str, Any] | Iterable[str] | str | None
    threads: int | None
    engine: str | None
    signature: str | None
    shape: Iterable[Any] | str | None
    xnnpack: bool | None
    preset: str | None
    mean: float | Iterable[float] | str | None
    std: float | Iterable[float] | str | None
    resize: str | None
    crop: float | str | None
    filter: str | None
    bgr: bool | None
    head: str | None
    recipe: StrPath | None
    like: StrPath | None
    raw: str | type | Sequence[Any] | None
    labels: StrPath | Iterable[str] | Mapping[Any, Any] | None
    task: str | None
    runs: int | None
    warmup: int | None
    max_secs: float | None
    profile: bool | None
    duration: float | None
    rate: float | None
    streams: int | None
    beside: StrPath | bytes | Iterable[Any] | None
    cpus: int | Iterable[int] | str | None
    tag: str | None
    data: StrPath | None
    limit: int | None
    label_column: str | int | None
    label_offset: int | None
    label_map: StrPath | Mapping[Any, Any] | None

class DeployKeywords(TypedDict, total=False):
    host: str | None
    port: int | None
    tracker: tuple[str, int] | str | None
    key: str | None
    custom_addr: str | None
    name: str | None
    tpu: str | None
    credentials: StrPath | None
    insecure: bool | None
