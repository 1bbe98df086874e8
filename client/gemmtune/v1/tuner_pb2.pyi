from google.protobuf import descriptor_pb2 as _descriptor_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_READ: _ClassVar[Role]
    ROLE_WRITE: _ClassVar[Role]

class Source(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SOURCE_UNSPECIFIED: _ClassVar[Source]
    SOURCE_PINNED: _ClassVar[Source]
    SOURCE_MEASURED: _ClassVar[Source]
    SOURCE_NEAREST: _ClassVar[Source]
    SOURCE_SIMILAR_DEVICE: _ClassVar[Source]
    SOURCE_ESTIMATED: _ClassVar[Source]

class Fate(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FATE_UNSPECIFIED: _ClassVar[Fate]
    FATE_INFEASIBLE: _ClassVar[Fate]
    FATE_PRUNED: _ClassVar[Fate]
    FATE_FAILED: _ClassVar[Fate]
    FATE_FAULTED: _ClassVar[Fate]
    FATE_TIMED_OUT: _ClassVar[Fate]
    FATE_WRONG: _ClassVar[Fate]
    FATE_OUTRUN: _ClassVar[Fate]
    FATE_FINALIST: _ClassVar[Fate]

class Standing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STANDING_UNSPECIFIED: _ClassVar[Standing]
    STANDING_CURRENT: _ClassVar[Standing]
    STANDING_FALLBACK: _ClassVar[Standing]
    STANDING_WITHHELD: _ClassVar[Standing]

class Effort(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EFFORT_UNSPECIFIED: _ClassVar[Effort]
    EFFORT_QUICK: _ClassVar[Effort]
    EFFORT_DEFAULT: _ClassVar[Effort]
    EFFORT_EXHAUSTIVE: _ClassVar[Effort]

class JobState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOB_STATE_UNSPECIFIED: _ClassVar[JobState]
    JOB_STATE_QUEUED: _ClassVar[JobState]
    JOB_STATE_RUNNING: _ClassVar[JobState]
    JOB_STATE_SUCCEEDED: _ClassVar[JobState]
    JOB_STATE_FAILED: _ClassVar[JobState]
    JOB_STATE_CANCELLED: _ClassVar[JobState]

class TaskState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TASK_STATE_UNSPECIFIED: _ClassVar[TaskState]
    TASK_STATE_QUEUED: _ClassVar[TaskState]
    TASK_STATE_RUNNING: _ClassVar[TaskState]
    TASK_STATE_TUNED: _ClassVar[TaskState]
    TASK_STATE_SKIPPED: _ClassVar[TaskState]
    TASK_STATE_FAILED: _ClassVar[TaskState]
    TASK_STATE_CANCELLED: _ClassVar[TaskState]

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_IDLE: _ClassVar[WorkerState]
    WORKER_STATE_BUSY: _ClassVar[WorkerState]
    WORKER_STATE_DRAINING: _ClassVar[WorkerState]
    WORKER_STATE_UNHEALTHY: _ClassVar[WorkerState]
    WORKER_STATE_STOPPED: _ClassVar[WorkerState]
    WORKER_STATE_LOST: _ClassVar[WorkerState]
ROLE_UNSPECIFIED: Role
ROLE_READ: Role
ROLE_WRITE: Role
SOURCE_UNSPECIFIED: Source
SOURCE_PINNED: Source
SOURCE_MEASURED: Source
SOURCE_NEAREST: Source
SOURCE_SIMILAR_DEVICE: Source
SOURCE_ESTIMATED: Source
FATE_UNSPECIFIED: Fate
FATE_INFEASIBLE: Fate
FATE_PRUNED: Fate
FATE_FAILED: Fate
FATE_FAULTED: Fate
FATE_TIMED_OUT: Fate
FATE_WRONG: Fate
FATE_OUTRUN: Fate
FATE_FINALIST: Fate
STANDING_UNSPECIFIED: Standing
STANDING_CURRENT: Standing
STANDING_FALLBACK: Standing
STANDING_WITHHELD: Standing
EFFORT_UNSPECIFIED: Effort
EFFORT_QUICK: Effort
EFFORT_DEFAULT: Effort
EFFORT_EXHAUSTIVE: Effort
JOB_STATE_UNSPECIFIED: JobState
JOB_STATE_QUEUED: JobState
JOB_STATE_RUNNING: JobState
JOB_STATE_SUCCEEDED: JobState
JOB_STATE_FAILED: JobState
JOB_STATE_CANCELLED: JobState
TASK_STATE_UNSPECIFIED: TaskState
TASK_STATE_QUEUED: TaskState
TASK_STATE_RUNNING: TaskState
TASK_STATE_TUNED: TaskState
TASK_STATE_SKIPPED: TaskState
TASK_STATE_FAILED: TaskState
TASK_STATE_CANCELLED: TaskState
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_IDLE: WorkerState
WORKER_STATE_BUSY: WorkerState
WORKER_STATE_DRAINING: WorkerState
WORKER_STATE_UNHEALTHY: WorkerState
WORKER_STATE_STOPPED: WorkerState
WORKER_STATE_LOST: WorkerState
ROLE_FIELD_NUMBER: _ClassVar[int]
role: _descriptor.FieldDescriptor

class Problem(_message.Message):
    __slots__ = ("m", "n", "k", "dtype", "a_dtype", "out_dtype", "group_size", "scaling", "a_order", "b_order", "d_order", "a_alignment", "b_alignment", "d_alignment", "batch", "groups", "a_striding", "b_striding", "bias", "channel_scale", "activation", "reads_c", "batch_invariant", "gate_up")
    M_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    A_DTYPE_FIELD_NUMBER: _ClassVar[int]
    OUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    SCALING_FIELD_NUMBER: _ClassVar[int]
    A_ORDER_FIELD_NUMBER: _ClassVar[int]
    B_ORDER_FIELD_NUMBER: _ClassVar[int]
    D_ORDER_FIELD_NUMBER: _ClassVar[int]
    A_ALIGNMENT_FIELD_NUMBER: _ClassVar[int]
    B_ALIGNMENT_FIELD_NUMBER: _ClassVar[int]
    D_ALIGNMENT_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    A_STRIDING_FIELD_NUMBER: _ClassVar[int]
    B_STRIDING_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_SCALE_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    READS_C_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    GATE_UP_FIELD_NUMBER: _ClassVar[int]
    m: int
    n: int
    k: int
    dtype: str
    a_dtype: str
    out_dtype: str
    group_size: int
    scaling: str
    a_order: str
    b_order: str
    d_order: str
    a_alignment: int
    b_alignment: int
    d_alignment: int
    batch: int
    groups: int
    a_striding: str
    b_striding: str
    bias: bool
    channel_scale: bool
    activation: str
    reads_c: bool
    batch_invariant: bool
    gate_up: str
    def __init__(self, m: _Optional[int] = ..., n: _Optional[int] = ..., k: _Optional[int] = ..., dtype: _Optional[str] = ..., a_dtype: _Optional[str] = ..., out_dtype: _Optional[str] = ..., group_size: _Optional[int] = ..., scaling: _Optional[str] = ..., a_order: _Optional[str] = ..., b_order: _Optional[str] = ..., d_order: _Optional[str] = ..., a_alignment: _Optional[int] = ..., b_alignment: _Optional[int] = ..., d_alignment: _Optional[int] = ..., batch: _Optional[int] = ..., groups: _Optional[int] = ..., a_striding: _Optional[str] = ..., b_striding: _Optional[str] = ..., bias: bool = ..., channel_scale: bool = ..., activation: _Optional[str] = ..., reads_c: bool = ..., batch_invariant: bool = ..., gate_up: _Optional[str] = ...) -> None: ...

class LaunchSpec(_message.Message):
    __slots__ = ("family", "version", "params", "split_k", "swizzle", "stages", "workspace_bytes")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_K_FIELD_NUMBER: _ClassVar[int]
    SWIZZLE_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    family: str
    version: int
    params: _containers.ScalarMap[str, int]
    split_k: int
    swizzle: int
    stages: int
    workspace_bytes: int
    def __init__(self, family: _Optional[str] = ..., version: _Optional[int] = ..., params: _Optional[_Mapping[str, int]] = ..., split_k: _Optional[int] = ..., swizzle: _Optional[int] = ..., stages: _Optional[int] = ..., workspace_bytes: _Optional[int] = ...) -> None: ...

class TimedSpec(_message.Message):
    __slots__ = ("spec", "time_us")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    TIME_US_FIELD_NUMBER: _ClassVar[int]
    spec: LaunchSpec
    time_us: float
    def __init__(self, spec: _Optional[_Union[LaunchSpec, _Mapping]] = ..., time_us: _Optional[float] = ...) -> None: ...

class Revision(_message.Message):
    __slots__ = ("epoch", "number")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    epoch: str
    number: int
    def __init__(self, epoch: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Environment(_message.Message):
    __slots__ = ("name", "fingerprints", "withheld")
    class FingerprintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprints: _containers.ScalarMap[str, str]
    withheld: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., fingerprints: _Optional[_Mapping[str, str]] = ..., withheld: _Optional[_Iterable[str]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("spec", "source", "stale", "time_us", "baseline_us", "runners_up", "device", "measured_on", "measured_m", "environment")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    TIME_US_FIELD_NUMBER: _ClassVar[int]
    BASELINE_US_FIELD_NUMBER: _ClassVar[int]
    RUNNERS_UP_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEASURED_ON_FIELD_NUMBER: _ClassVar[int]
    MEASURED_M_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    spec: LaunchSpec
    source: Source
    stale: bool
    time_us: float
    baseline_us: float
    runners_up: _containers.RepeatedCompositeFieldContainer[TimedSpec]
    device: str
    measured_on: str
    measured_m: int
    environment: str
    def __init__(self, spec: _Optional[_Union[LaunchSpec, _Mapping]] = ..., source: _Optional[_Union[Source, str]] = ..., stale: bool = ..., time_us: _Optional[float] = ..., baseline_us: _Optional[float] = ..., runners_up: _Optional[_Iterable[_Union[TimedSpec, _Mapping]]] = ..., device: _Optional[str] = ..., measured_on: _Optional[str] = ..., measured_m: _Optional[int] = ..., environment: _Optional[str] = ...) -> None: ...

class Constraints(_message.Message):
    __slots__ = ("environment", "families", "max_workspace_bytes")
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    FAMILIES_FIELD_NUMBER: _ClassVar[int]
    MAX_WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    environment: str
    families: _containers.RepeatedScalarFieldContainer[str]
    max_workspace_bytes: int
    def __init__(self, environment: _Optional[str] = ..., families: _Optional[_Iterable[str]] = ..., max_workspace_bytes: _Optional[int] = ...) -> None: ...

class GetBestKernelRequest(_message.Message):
    __slots__ = ("problem", "device", "constraints")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    device: str
    constraints: Constraints
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., device: _Optional[str] = ..., constraints: _Optional[_Union[Constraints, _Mapping]] = ...) -> None: ...

class GetBestKernelResponse(_message.Message):
    __slots__ = ("answer",)
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    answer: Answer
    def __init__(self, answer: _Optional[_Union[Answer, _Mapping]] = ...) -> None: ...

class BatchGetBestKernelsRequest(_message.Message):
    __slots__ = ("problems", "device", "constraints")
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    device: str
    constraints: Constraints
    def __init__(self, problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ..., device: _Optional[str] = ..., constraints: _Optional[_Union[Constraints, _Mapping]] = ...) -> None: ...

class BatchGetBestKernelsResponse(_message.Message):
    __slots__ = ("outcomes",)
    class Outcome(_message.Message):
        __slots__ = ("answer", "error")
        ANSWER_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        answer: Answer
        error: str
        def __init__(self, answer: _Optional[_Union[Answer, _Mapping]] = ..., error: _Optional[str] = ...) -> None: ...
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[BatchGetBestKernelsResponse.Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[BatchGetBestKernelsResponse.Outcome, _Mapping]]] = ...) -> None: ...

class Best(_message.Message):
    __slots__ = ("key", "m", "environment", "ranking", "baseline_us", "fingerprint", "revision")
    KEY_FIELD_NUMBER: _ClassVar[int]
    M_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    RANKING_FIELD_NUMBER: _ClassVar[int]
    BASELINE_US_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    key: str
    m: int
    environment: str
    ranking: _containers.RepeatedCompositeFieldContainer[TimedSpec]
    baseline_us: float
    fingerprint: str
    revision: int
    def __init__(self, key: _Optional[str] = ..., m: _Optional[int] = ..., environment: _Optional[str] = ..., ranking: _Optional[_Iterable[_Union[TimedSpec, _Mapping]]] = ..., baseline_us: _Optional[float] = ..., fingerprint: _Optional[str] = ..., revision: _Optional[int] = ...) -> None: ...

class Pin(_message.Message):
    __slots__ = ("device", "key", "m", "spec", "reason", "revision", "create_time")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    M_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    device: str
    key: str
    m: int
    spec: LaunchSpec
    reason: str
    revision: int
    create_time: _timestamp_pb2.Timestamp
    def __init__(self, device: _Optional[str] = ..., key: _Optional[str] = ..., m: _Optional[int] = ..., spec: _Optional[_Union[LaunchSpec, _Mapping]] = ..., reason: _Optional[str] = ..., revision: _Optional[int] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class WatchKernelsRequest(_message.Message):
    __slots__ = ("device", "after", "frozen_at")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    FROZEN_AT_FIELD_NUMBER: _ClassVar[int]
    device: str
    after: Revision
    frozen_at: Revision
    def __init__(self, device: _Optional[str] = ..., after: _Optional[_Union[Revision, _Mapping]] = ..., frozen_at: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class WatchKernelsResponse(_message.Message):
    __slots__ = ("device", "reset", "bests", "pins", "environment", "revision")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    BESTS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    device: str
    reset: bool
    bests: _containers.RepeatedCompositeFieldContainer[Best]
    pins: _containers.RepeatedCompositeFieldContainer[Pin]
    environment: Environment
    revision: Revision
    def __init__(self, device: _Optional[str] = ..., reset: bool = ..., bests: _Optional[_Iterable[_Union[Best, _Mapping]]] = ..., pins: _Optional[_Iterable[_Union[Pin, _Mapping]]] = ..., environment: _Optional[_Union[Environment, _Mapping]] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("problem", "source", "stale", "calls", "captures", "rejections", "lookups", "rejected_spec", "rejection_reason")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    REJECTED_SPEC_FIELD_NUMBER: _ClassVar[int]
    REJECTION_REASON_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    source: Source
    stale: bool
    calls: int
    captures: int
    rejections: int
    lookups: int
    rejected_spec: str
    rejection_reason: str
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., source: _Optional[_Union[Source, str]] = ..., stale: bool = ..., calls: _Optional[int] = ..., captures: _Optional[int] = ..., rejections: _Optional[int] = ..., lookups: _Optional[int] = ..., rejected_spec: _Optional[str] = ..., rejection_reason: _Optional[str] = ...) -> None: ...

class ReportUsageRequest(_message.Message):
    __slots__ = ("device", "usage")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    device: str
    usage: _containers.RepeatedCompositeFieldContainer[Usage]
    def __init__(self, device: _Optional[str] = ..., usage: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ...) -> None: ...

class ReportUsageResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Timing(_message.Message):
    __slots__ = ("median_us", "low_us", "high_us", "sample_count")
    MEDIAN_US_FIELD_NUMBER: _ClassVar[int]
    LOW_US_FIELD_NUMBER: _ClassVar[int]
    HIGH_US_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    median_us: float
    low_us: float
    high_us: float
    sample_count: int
    def __init__(self, median_us: _Optional[float] = ..., low_us: _Optional[float] = ..., high_us: _Optional[float] = ..., sample_count: _Optional[int] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("spec", "fate", "reason", "estimate_us", "timing")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ESTIMATE_US_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    spec: LaunchSpec
    fate: Fate
    reason: str
    estimate_us: float
    timing: Timing
    def __init__(self, spec: _Optional[_Union[LaunchSpec, _Mapping]] = ..., fate: _Optional[_Union[Fate, str]] = ..., reason: _Optional[str] = ..., estimate_us: _Optional[float] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Conditions(_message.Message):
    __slots__ = ("sm_clock_mhz", "throttle_reasons", "other_processes", "disturbance")
    SM_CLOCK_MHZ_FIELD_NUMBER: _ClassVar[int]
    THROTTLE_REASONS_FIELD_NUMBER: _ClassVar[int]
    OTHER_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    DISTURBANCE_FIELD_NUMBER: _ClassVar[int]
    sm_clock_mhz: int
    throttle_reasons: _containers.RepeatedScalarFieldContainer[str]
    other_processes: int
    disturbance: str
    def __init__(self, sm_clock_mhz: _Optional[int] = ..., throttle_reasons: _Optional[_Iterable[str]] = ..., other_processes: _Optional[int] = ..., disturbance: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("id", "device", "environment", "problem", "spec", "timing", "baseline", "error", "runners_up", "candidates", "fingerprint", "conditions", "elapsed_s", "worker", "create_time", "best", "stale", "narrowed")
    ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    BASELINE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RUNNERS_UP_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    NARROWED_FIELD_NUMBER: _ClassVar[int]
    id: int
    device: str
    environment: str
    problem: Problem
    spec: LaunchSpec
    timing: Timing
    baseline: Timing
    error: float
    runners_up: _containers.RepeatedCompositeFieldContainer[Candidate]
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    fingerprint: str
    conditions: Conditions
    elapsed_s: float
    worker: str
    create_time: _timestamp_pb2.Timestamp
    best: bool
    stale: bool
    narrowed: bool
    def __init__(self, id: _Optional[int] = ..., device: _Optional[str] = ..., environment: _Optional[str] = ..., problem: _Optional[_Union[Problem, _Mapping]] = ..., spec: _Optional[_Union[LaunchSpec, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., baseline: _Optional[_Union[Timing, _Mapping]] = ..., error: _Optional[float] = ..., runners_up: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., fingerprint: _Optional[str] = ..., conditions: _Optional[_Union[Conditions, _Mapping]] = ..., elapsed_s: _Optional[float] = ..., worker: _Optional[str] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., best: bool = ..., stale: bool = ..., narrowed: bool = ...) -> None: ...

class ListResultsRequest(_message.Message):
    __slots__ = ("device", "problem", "environment", "best_only", "include_candidates", "page_size", "page_token")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    BEST_ONLY_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    device: str
    problem: Problem
    environment: str
    best_only: bool
    include_candidates: bool
    page_size: int
    page_token: str
    def __init__(self, device: _Optional[str] = ..., problem: _Optional[_Union[Problem, _Mapping]] = ..., environment: _Optional[str] = ..., best_only: bool = ..., include_candidates: bool = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListResultsResponse(_message.Message):
    __slots__ = ("results", "next_page_token", "revision")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    next_page_token: str
    revision: Revision
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class ImportResultsRequest(_message.Message):
    __slots__ = ("results", "pins")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    pins: _containers.RepeatedCompositeFieldContainer[Pin]
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., pins: _Optional[_Iterable[_Union[Pin, _Mapping]]] = ...) -> None: ...

class ImportResultsResponse(_message.Message):
    __slots__ = ("added_results", "known_results", "added_pins", "revision", "changed_bests", "skipped_pins", "pin_warnings")
    ADDED_RESULTS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_RESULTS_FIELD_NUMBER: _ClassVar[int]
    ADDED_PINS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    CHANGED_BESTS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_PINS_FIELD_NUMBER: _ClassVar[int]
    PIN_WARNINGS_FIELD_NUMBER: _ClassVar[int]
    added_results: int
    known_results: int
    added_pins: int
    revision: Revision
    changed_bests: int
    skipped_pins: int
    pin_warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, added_results: _Optional[int] = ..., known_results: _Optional[int] = ..., added_pins: _Optional[int] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ..., changed_bests: _Optional[int] = ..., skipped_pins: _Optional[int] = ..., pin_warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class SnapshotPart(_message.Message):
    __slots__ = ("results", "pins", "pinned_results", "environments")
    class EnvironmentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Environment
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Environment, _Mapping]] = ...) -> None: ...
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    PINNED_RESULTS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    pins: _containers.RepeatedCompositeFieldContainer[Pin]
    pinned_results: _containers.RepeatedCompositeFieldContainer[Result]
    environments: _containers.MessageMap[str, Environment]
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., pins: _Optional[_Iterable[_Union[Pin, _Mapping]]] = ..., pinned_results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., environments: _Optional[_Mapping[str, Environment]] = ...) -> None: ...

class ImportSnapshotRequest(_message.Message):
    __slots__ = ("part", "last")
    PART_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    part: SnapshotPart
    last: bool
    def __init__(self, part: _Optional[_Union[SnapshotPart, _Mapping]] = ..., last: bool = ...) -> None: ...

class ImportSnapshotResponse(_message.Message):
    __slots__ = ("imported",)
    IMPORTED_FIELD_NUMBER: _ClassVar[int]
    imported: ImportResultsResponse
    def __init__(self, imported: _Optional[_Union[ImportResultsResponse, _Mapping]] = ...) -> None: ...

class ExportSnapshotRequest(_message.Message):
    __slots__ = ("device", "page_token")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    device: str
    page_token: str
    def __init__(self, device: _Optional[str] = ..., page_token: _Optional[str] = ...) -> None: ...

class ExportSnapshotResponse(_message.Message):
    __slots__ = ("part", "next_page_token", "revision")
    PART_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    part: SnapshotPart
    next_page_token: str
    revision: Revision
    def __init__(self, part: _Optional[_Union[SnapshotPart, _Mapping]] = ..., next_page_token: _Optional[str] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class DiffBestsRequest(_message.Message):
    __slots__ = ("device", "before", "after", "page_size", "page_token")
    class Side(_message.Message):
        __slots__ = ("environment", "revision")
        ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
        REVISION_FIELD_NUMBER: _ClassVar[int]
        environment: str
        revision: Revision
        def __init__(self, environment: _Optional[str] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    device: str
    before: DiffBestsRequest.Side
    after: DiffBestsRequest.Side
    page_size: int
    page_token: str
    def __init__(self, device: _Optional[str] = ..., before: _Optional[_Union[DiffBestsRequest.Side, _Mapping]] = ..., after: _Optional[_Union[DiffBestsRequest.Side, _Mapping]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class DiffBestsResponse(_message.Message):
    __slots__ = ("device", "differences", "next_page_token")
    class Difference(_message.Message):
        __slots__ = ("problem", "before", "after")
        PROBLEM_FIELD_NUMBER: _ClassVar[int]
        BEFORE_FIELD_NUMBER: _ClassVar[int]
        AFTER_FIELD_NUMBER: _ClassVar[int]
        problem: Problem
        before: TimedSpec
        after: TimedSpec
        def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., before: _Optional[_Union[TimedSpec, _Mapping]] = ..., after: _Optional[_Union[TimedSpec, _Mapping]] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    device: str
    differences: _containers.RepeatedCompositeFieldContainer[DiffBestsResponse.Difference]
    next_page_token: str
    def __init__(self, device: _Optional[str] = ..., differences: _Optional[_Iterable[_Union[DiffBestsResponse.Difference, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class RestoreBestsRequest(_message.Message):
    __slots__ = ("revision", "device")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    revision: Revision
    device: str
    def __init__(self, revision: _Optional[_Union[Revision, _Mapping]] = ..., device: _Optional[str] = ...) -> None: ...

class RestoreBestsResponse(_message.Message):
    __slots__ = ("changed_bests", "revision", "previous_revision")
    CHANGED_BESTS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_REVISION_FIELD_NUMBER: _ClassVar[int]
    changed_bests: int
    revision: Revision
    previous_revision: Revision
    def __init__(self, changed_bests: _Optional[int] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ..., previous_revision: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class EnvironmentStatus(_message.Message):
    __slots__ = ("device", "name", "standing", "bests")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    BESTS_FIELD_NUMBER: _ClassVar[int]
    device: str
    name: str
    standing: Standing
    bests: int
    def __init__(self, device: _Optional[str] = ..., name: _Optional[str] = ..., standing: _Optional[_Union[Standing, str]] = ..., bests: _Optional[int] = ...) -> None: ...

class ListEnvironmentsRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class ListEnvironmentsResponse(_message.Message):
    __slots__ = ("environments",)
    ENVIRONMENTS_FIELD_NUMBER: _ClassVar[int]
    environments: _containers.RepeatedCompositeFieldContainer[EnvironmentStatus]
    def __init__(self, environments: _Optional[_Iterable[_Union[EnvironmentStatus, _Mapping]]] = ...) -> None: ...

class PromoteEnvironmentRequest(_message.Message):
    __slots__ = ("environment", "device")
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    environment: str
    device: str
    def __init__(self, environment: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...

class PromoteEnvironmentResponse(_message.Message):
    __slots__ = ("promotions", "revision")
    class Promotion(_message.Message):
        __slots__ = ("device", "previous_environment")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        PREVIOUS_ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
        device: str
        previous_environment: str
        def __init__(self, device: _Optional[str] = ..., previous_environment: _Optional[str] = ...) -> None: ...
    PROMOTIONS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    promotions: _containers.RepeatedCompositeFieldContainer[PromoteEnvironmentResponse.Promotion]
    revision: Revision
    def __init__(self, promotions: _Optional[_Iterable[_Union[PromoteEnvironmentResponse.Promotion, _Mapping]]] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ...) -> None: ...

class ModelLayer(_message.Message):
    __slots__ = ("name", "count", "one_token", "expert_ranks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ONE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    EXPERT_RANKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    one_token: Problem
    expert_ranks: int
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., one_token: _Optional[_Union[Problem, _Mapping]] = ..., expert_ranks: _Optional[int] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("id", "name", "layers", "tune_time", "serve_time")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TUNE_TIME_FIELD_NUMBER: _ClassVar[int]
    SERVE_TIME_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    layers: _containers.RepeatedCompositeFieldContainer[ModelLayer]
    tune_time: _timestamp_pb2.Timestamp
    serve_time: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[ModelLayer, _Mapping]]] = ..., tune_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., serve_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class AddModelRequest(_message.Message):
    __slots__ = ("name", "layers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedCompositeFieldContainer[ModelLayer]
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[ModelLayer, _Mapping]]] = ...) -> None: ...

class AddModelResponse(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class ReportModelRequest(_message.Message):
    __slots__ = ("name", "layers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedCompositeFieldContainer[ModelLayer]
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[ModelLayer, _Mapping]]] = ...) -> None: ...

class ReportModelResponse(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models", "next_page_token")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    next_page_token: str
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class PinKernelRequest(_message.Message):
    __slots__ = ("problem", "device", "spec", "result_id", "reason")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    RESULT_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    device: str
    spec: LaunchSpec
    result_id: int
    reason: str
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., device: _Optional[str] = ..., spec: _Optional[_Union[LaunchSpec, _Mapping]] = ..., result_id: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class PinKernelResponse(_message.Message):
    __slots__ = ("pin",)
    PIN_FIELD_NUMBER: _ClassVar[int]
    pin: Pin
    def __init__(self, pin: _Optional[_Union[Pin, _Mapping]] = ...) -> None: ...

class UnpinKernelRequest(_message.Message):
    __slots__ = ("problem", "device", "reason")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    device: str
    reason: str
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., device: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class UnpinKernelResponse(_message.Message):
    __slots__ = ("pin",)
    PIN_FIELD_NUMBER: _ClassVar[int]
    pin: Pin
    def __init__(self, pin: _Optional[_Union[Pin, _Mapping]] = ...) -> None: ...

class ListPinsRequest(_message.Message):
    __slots__ = ("device", "problem", "include_history", "page_size", "page_token")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_HISTORY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    device: str
    problem: Problem
    include_history: bool
    page_size: int
    page_token: str
    def __init__(self, device: _Optional[str] = ..., problem: _Optional[_Union[Problem, _Mapping]] = ..., include_history: bool = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListPinsResponse(_message.Message):
    __slots__ = ("pins", "next_page_token")
    PINS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    pins: _containers.RepeatedCompositeFieldContainer[Pin]
    next_page_token: str
    def __init__(self, pins: _Optional[_Iterable[_Union[Pin, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("total", "queued", "running", "tuned", "skipped", "failed", "cancelled")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    TUNED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    total: int
    queued: int
    running: int
    tuned: int
    skipped: int
    failed: int
    cancelled: int
    def __init__(self, total: _Optional[int] = ..., queued: _Optional[int] = ..., running: _Optional[int] = ..., tuned: _Optional[int] = ..., skipped: _Optional[int] = ..., failed: _Optional[int] = ..., cancelled: _Optional[int] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "state", "progress", "eta_s", "waiting_for", "devices", "priority", "labels", "create_time", "finish_time")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    ETA_S_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    FINISH_TIME_FIELD_NUMBER: _ClassVar[int]
    id: int
    state: JobState
    progress: Progress
    eta_s: float
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    devices: _containers.RepeatedScalarFieldContainer[str]
    priority: int
    labels: _containers.ScalarMap[str, str]
    create_time: _timestamp_pb2.Timestamp
    finish_time: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[int] = ..., state: _Optional[_Union[JobState, str]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., eta_s: _Optional[float] = ..., waiting_for: _Optional[_Iterable[str]] = ..., devices: _Optional[_Iterable[str]] = ..., priority: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., finish_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("problem", "device", "state", "reason", "attempts", "worker", "result")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    device: str
    state: TaskState
    reason: str
    attempts: int
    worker: str
    result: Result
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., device: _Optional[str] = ..., state: _Optional[_Union[TaskState, str]] = ..., reason: _Optional[str] = ..., attempts: _Optional[int] = ..., worker: _Optional[str] = ..., result: _Optional[_Union[Result, _Mapping]] = ...) -> None: ...

class SubmitJobRequest(_message.Message):
    __slots__ = ("problems", "devices", "priority", "labels", "idempotency_key", "force", "stale", "environment", "effort", "budget_s", "families")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    BUDGET_S_FIELD_NUMBER: _ClassVar[int]
    FAMILIES_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    devices: _containers.RepeatedScalarFieldContainer[str]
    priority: int
    labels: _containers.ScalarMap[str, str]
    idempotency_key: str
    force: bool
    stale: bool
    environment: str
    effort: Effort
    budget_s: float
    families: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ..., devices: _Optional[_Iterable[str]] = ..., priority: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., idempotency_key: _Optional[str] = ..., force: bool = ..., stale: bool = ..., environment: _Optional[str] = ..., effort: _Optional[_Union[Effort, str]] = ..., budget_s: _Optional[float] = ..., families: _Optional[_Iterable[str]] = ...) -> None: ...

class SubmitJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id", "page_size", "page_token")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    id: int
    page_size: int
    page_token: str
    def __init__(self, id: _Optional[int] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class GetJobResponse(_message.Message):
    __slots__ = ("job", "tasks", "next_page_token")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    job: Job
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    next_page_token: str
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ("labels", "page_size", "page_token")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.ScalarMap[str, str]
    page_size: int
    page_token: str
    def __init__(self, labels: _Optional[_Mapping[str, str]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs", "next_page_token")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    next_page_token: str
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class WatchJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class WatchJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class RetryJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class RetryJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("id", "host", "pid", "gpu", "device", "environment", "state", "reason", "problem", "child_restarts", "start_time", "heartbeat_time")
    ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    CHILD_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    START_TIME_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_TIME_FIELD_NUMBER: _ClassVar[int]
    id: str
    host: str
    pid: int
    gpu: str
    device: str
    environment: str
    state: WorkerState
    reason: str
    problem: Problem
    child_restarts: int
    start_time: _timestamp_pb2.Timestamp
    heartbeat_time: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., gpu: _Optional[str] = ..., device: _Optional[str] = ..., environment: _Optional[str] = ..., state: _Optional[_Union[WorkerState, str]] = ..., reason: _Optional[str] = ..., problem: _Optional[_Union[Problem, _Mapping]] = ..., child_restarts: _Optional[int] = ..., start_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., heartbeat_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers", "next_page_token")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[Worker]
    next_page_token: str
    def __init__(self, workers: _Optional[_Iterable[_Union[Worker, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...
