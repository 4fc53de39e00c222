// What the server sends.

type Times = Record<string, number>;

interface RankTimes {
  rank: number;
  forward_ns: number;
  wait_ns: number;
  blame_ns: number;
  profile: Times | null;
  /** One layer's time in each phase, if only some layers are timed. */
  sampled?: Record<string, { layers: number; of: number; mean_ns: number }> | null;
}

interface RankView extends RankTimes {
  device: string;
  speed_ratio: number | null;
  transfer_ns: number;
}

interface Step {
  step: number;
  kind: string;
  rows: number;
  tokens: number;
  started_at: string;
  wall_ns: number;
  critical_path: Times;
  ranks: RankTimes[];
}

interface SlowStep {
  ratio: number;
  cause: string;
  slow: Step;
  typical: Step;
}

interface Second {
  seconds_ago: number;
  kind: string;
  steps: number;
  rows: number;
  slowest_ns: number;
  critical_path: Times;
}

interface Counts {
  good: number;
  bad: number;
}

interface SloStatus extends Counts {
  slo: string;
  burn_5m: number | null;
  burn_1h: number | null;
  is_unmeetable: boolean;
}

interface EngineSummary {
  name: string;
  ready: boolean;
  health: string;
}

interface RequestRecord {
  id: string;
  engine: string;
  outcome: string;
  arrived: string;
  prompt_tokens: number;
  cached_tokens: number;
  output_tokens: number;
  draft_tokens: number;
  accepted_tokens: number;
  ttft_ns: number | null;
  max_itl_ns: number | null;
  e2e_ns: number;
  parts: Times;
  missed: string[];
  tier: string;
  cause: string | null;
  factor: string;
  causes: { cause: string; ns: number }[];
  stack: string[] | null;
  explanation: string;
  remedies: string[];
  /** When the other requests with its id arrived, if it was asked for by id. */
  namesakes?: string[];
}

interface Finding {
  level: string;
  headline: string;
  details: string[];
}

/** Why an engine takes no traffic. */
interface Unready {
  state: "starting" | "restarting" | "draining" | "hung" | "frozen" | "failed" | "stopped";
  reason: string;
  rank: number | null;
}

interface Status {
  engine: string;
  model: string;
  now: string;
  started: string;
  uptime_ns: number;
  restarts: { count: number; latest_ns_ago: number } | null;
  is_watched: boolean;
  /** Set if this is a watcher that has no engine yet. */
  awaits_reports_on: string | null;
  unready: Unready | null;
  finding: Finding & { stragglers: number[] };
  load: { running: number; waiting: number; kv_usage: number };
  current_step_ns: number;
  longest_step_ns: number;
  /** The figures that the engine does not give. */
  absent: string[];
}

interface CauseCount {
  cause: string;
  clause: string;
  requests: number;
}

interface Overview extends Status {
  dropped: number;
  history: Second[];
  ranks: RankView[];
  /** The quantiles are 0.5, 0.9, 0.99, 0.999 and 1. */
  latencies: { name: string; quantiles_ns: number[] | null }[];
  slos: SloStatus[];
  goodput: Counts;
  slowest: SlowStep[];
  misses: (CauseCount & { example: string; arrived: string })[];
  worst_requests: RequestRecord[];
}

interface EngineEvent {
  at: string;
  engine: string;
  kind: string;
  message: string;
}

interface Incident {
  began: string;
  ended: string;
  engines: string[];
  tiers: string[];
  missed: number;
  requests: number;
  causes: CauseCount[];
  /** Whether its misses came now and then over a long time. */
  is_steady: boolean;
  unrecovered: string[];
  summary: string;
  remedies: string[];
  best_change: string | null;
  worst: RequestRecord[];
  events: EngineEvent[];
}

interface Bucket {
  at: string;
  seconds: number;
  requests: number;
  missed: number;
  misses_by_cause: Record<string, number>;
}

/** What one record, or one server's memory, covers. */
interface Coverage {
  name: string;
  kind: string;
  since: string | null;
  until: string | null;
  has_requests: boolean;
  has_slos: boolean;
  notes: string[];
}

interface Digest {
  requests: number;
  missed: number;
  misses_by_cause: Record<string, number>;
  worst: RequestRecord[];
  worst_unfinished: RequestRecord[];
  events: EngineEvent[];
  incidents: Incident[];
  omitted_incidents: number;
  unreadable_lines: number;
  sources: Coverage[];
  unanswered: { url: string; reason: string }[];
  timeline: Bucket[];
  engines: { name: string; requests: number; missed: number }[];
  slow_replicas?: { engine: string; times_slower: number; summary: string }[];
}

/** In milliseconds since 1970. */
interface Span {
  since: number;
  until: number;
}

/** What `stepwatch report` puts in its file. */
interface PeriodReport {
  version: string;
  made: string;
  since: string | null;
  until: string | null;
  digest: Digest;
}
