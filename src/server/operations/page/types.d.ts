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
}

interface Finding {
  level: string;
  headline: string;
  details: string[];
}

/** Why /health answers 503, and whether /live does not. */
interface Unready {
  reason: string;
  isLive: boolean;
}

interface Overview {
  engine: string;
  model: string;
  started: string;
  uptime_ns: number;
  restarts: { count: number; latest_ns_ago: number } | null;
  finding: Finding & { stragglers: number[] };
  current_step_ns: number;
  load: { running: number; waiting: number; kv_usage: number };
  dropped: number;
  /** The figures that the engine does not give. */
  absent: string[];
  history: Second[];
  ranks: RankView[];
  /** The quantiles are 0.5, 0.9, 0.99, 0.999 and 1. */
  latencies: { name: string; quantiles_ns: number[] | null }[];
  slos: SloStatus[];
  goodput: Counts;
  slowest: SlowStep[];
  misses: { cause: string; clause: string; requests: number; example: string }[];
  worst_requests: RequestRecord[];
}
