//! From the ranks' heartbeats: whether the job hangs, and whether one rank holds the others up.

use std::time::Duration;

use lockstep_run::config::Config;
use lockstep_trainer::job::Activity;

use crate::protocol::Heartbeat;

/// Paces are compared over at least this long and this many passes of every rank.
const WINDOW: Duration = Duration::from_secs(5);
const WINDOW_PASSES: u64 = 10;
/// A rank is slow if it takes this multiple of the median in two windows in a row, and stays so in four.
const SLOW: f64 = 1.5;
const SLOW_WINDOWS: [usize; 2] = [2, 4];
const BETWEEN_WARNINGS: Duration = Duration::from_secs(600);

pub struct Watchdog {
    limit: Duration,
    long_limit: Duration,
    /// `None` for a rank that has ended.
    heartbeats: Vec<Option<Heartbeat>>,
    still: Duration,
    window: (Duration, Vec<Heartbeat>),
    /// Each rank's node. The ranks of a slow one may take turns at being the slowest.
    nodes: Vec<usize>,
    /// The node that has had the slowest rank, and its ratio in each of those windows.
    suspect: Option<(usize, Vec<f64>)>,
    until_warning: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// No rank stands out, and on a GPU a pass also waits for the weights that the others send.
    AllComputing { seconds: u64 },
    /// The rank is the first that is not just waiting for the others.
    Hang { rank: Option<(usize, Activity)>, seconds: u64, key: &'static str },
    /// A straggler, and its time for a pass over the median.
    Slow { rank: usize, ratio: f64 },
    /// The same for longer, with the least of its last ratios.
    StaysSlow { rank: usize, ratio: f64 },
}

impl Watchdog {
    /// `nodes` has a number for each rank's node.
    pub fn new(nodes: Vec<usize>, config: &Config) -> Watchdog {
        let ranks = nodes.len();
        let limit = Duration::from_secs(config.recovery.hang_seconds);
        Watchdog {
            limit,
            long_limit: limit.max(Duration::from_secs(config.collective.timeout_seconds)),
            heartbeats: vec![Some(Heartbeat::default()); ranks],
            still: Duration::ZERO,
            window: (Duration::ZERO, vec![Heartbeat::default(); ranks]),
            nodes,
            suspect: None,
            until_warning: Duration::ZERO,
        }
    }

    pub fn hear(&mut self, rank: usize, heartbeat: Option<Heartbeat>) {
        if self.heartbeats[rank].map(|earlier| earlier.moves) != heartbeat.map(|heartbeat| heartbeat.moves) {
            self.still = Duration::ZERO;
        }
        self.heartbeats[rank] = heartbeat;
    }

    pub fn pass(&mut self, time: Duration) -> Option<Verdict> {
        (self.still, self.window.0) = (self.still + time, self.window.0 + time);
        self.until_warning = self.until_warning.saturating_sub(time);
        self.hang().or_else(|| self.slow_rank())
    }

    fn hang(&self) -> Option<Verdict> {
        if self.still <= self.limit {
            return None;
        }
        let activities =
            self.heartbeats.iter().enumerate().filter_map(|(rank, heartbeat)| Some((rank, (*heartbeat)?.activity)));
        let busy: Vec<_> = activities.filter(|&(_, activity)| activity != Activity::Waiting).collect();
        let computing = busy.iter().filter(|&&(_, activity)| activity == Activity::Computing).count();
        if computing > 1 && computing == self.heartbeats.len() {
            return Some(Verdict::AllComputing { seconds: self.limit.as_secs() });
        }
        let (rank, limit, key) = match busy.iter().find(|&&(_, activity)| activity != Activity::Computing) {
            Some(may_take_long) => (Some(may_take_long), self.long_limit, "collective.timeout_seconds"),
            None => (busy.first(), self.limit, "recovery.hang_seconds"),
        };
        (self.still > limit).then_some(Verdict::Hang { rank: rank.copied(), seconds: limit.as_secs(), key })
    }

    fn slow_rank(&mut self) -> Option<Verdict> {
        if self.window.0 < WINDOW {
            return None;
        }
        let now: Vec<Heartbeat> = self.heartbeats.iter().copied().collect::<Option<_>>()?;
        let pace = |(now, before): (&Heartbeat, &Heartbeat)| {
            let passes = now.passes - before.passes;
            (passes >= WINDOW_PASSES).then(|| (now.work_seconds - before.work_seconds) / passes as f64)
        };
        let paces: Vec<f64> = now.iter().zip(&self.window.1).map(pace).collect::<Option<_>>()?;
        self.window = (Duration::ZERO, now);

        let mut ranks: Vec<usize> = (0..paces.len()).collect();
        ranks.sort_by(|&a, &b| paces[a].total_cmp(&paces[b]));
        let (rank, median) = (*ranks.last()?, ranks[(ranks.len() - 1) / 2]);
        let ratio = paces[rank] / paces[median];
        let node = self.nodes[rank];
        self.suspect.take_if(|(suspect, _)| *suspect != node || ratio < SLOW);
        if ratio < SLOW {
            return None;
        }
        let (_, ratios) = self.suspect.get_or_insert((node, Vec::new()));
        ratios.push(ratio);
        if ratios.len() >= SLOW_WINDOWS[1] {
            return Some(Verdict::StaysSlow { rank, ratio: std::mem::take(ratios).into_iter().fold(ratio, f64::min) });
        }
        (ratios.len() >= SLOW_WINDOWS[0] && self.until_warning.is_zero()).then(|| {
            self.until_warning = BETWEEN_WARNINGS;
            Verdict::Slow { rank, ratio }
        })
    }
}

#[cfg(test)]
mod tests {
    use lockstep_policy::family::{Families, Family};
    use lockstep_trainer::config_source::ConfigSource;
    use lockstep_trainer::job::Activity::{Computing, Evaluating, Reading, Saving, Waiting, WarmingUp};

    use super::*;

    fn watchdog(ranks: usize) -> Watchdog {
        const FAMILIES: &[Family] = &[Family::of::<lockstep_fact::FactConfig>()];
        let config = ConfigSource::defaults(Families::new(FAMILIES), &[]).unwrap().resolve().unwrap();
        Watchdog::new((0..ranks).collect(), &config)
    }

    /// After how many seconds ranks that stay at these activities are taken to hang, and who is blamed.
    fn hang(activities: [Activity; 2]) -> (usize, Option<usize>) {
        let mut watchdog = watchdog(2);
        let verdict = |second| {
            for (rank, activity) in activities.into_iter().enumerate() {
                watchdog.hear(rank, Some(Heartbeat { activity, moves: 5, ..Heartbeat::default() }));
            }
            match watchdog.pass(Duration::from_secs(1))? {
                Verdict::Hang { rank, .. } => Some((second, rank.map(|(rank, _)| rank))),
                Verdict::AllComputing { .. } => Some((second, None)),
                Verdict::Slow { .. } | Verdict::StaysSlow { .. } => None,
            }
        };
        (0..10_000).find_map(verdict).unwrap()
    }

    #[test]
    fn slow_work_is_given_longer_than_a_hang() {
        assert_eq!(hang([Waiting, Computing]), (300, Some(1)));
        assert_eq!(hang([Waiting, Waiting]), (300, None));
        assert_eq!(hang([Computing, Computing]), (300, None));
        for slow in [Saving, Evaluating, Reading, WarmingUp] {
            assert_eq!(hang([slow, Waiting]), (900, Some(0)));
        }
    }

    #[test]
    fn a_save_that_moves_on_never_hangs() {
        let mut watchdog = watchdog(1);
        for moves in 1..100 {
            watchdog.hear(0, Some(Heartbeat { activity: Saving, moves, ..Heartbeat::default() }));
            assert_eq!(watchdog.pass(Duration::from_secs(800)), None);
        }
    }

    #[test]
    fn a_rank_is_slow_by_its_pace_and_not_by_its_share() {
        let verdicts = |seconds: [f64; 3], passes: [u64; 3]| {
            let mut watchdog = watchdog(3);
            let window = |moves: u64| {
                for rank in 0..3 {
                    let (passes, work_seconds) = (moves * passes[rank], moves as f64 * seconds[rank]);
                    watchdog.hear(rank, Some(Heartbeat { activity: Waiting, moves, passes, work_seconds }));
                }
                watchdog.pass(WINDOW)
            };
            (1..20).filter_map(window).collect::<Vec<_>>()
        };
        // One warning, and then a verdict on the node for every four windows.
        let mut slow = vec![Verdict::Slow { rank: 1, ratio: 2.0 }];
        slow.resize_with(5, || Verdict::StaysSlow { rank: 1, ratio: 2.0 });
        assert_eq!(verdicts([1.0, 2.0, 1.0], [10, 10, 10]), slow);
        assert_eq!(verdicts([1.0, 2.0, 1.0], [10, 20, 10]), []);
    }
}
