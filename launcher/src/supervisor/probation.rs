//! Nodes that the job is faster without. They are left out for a while, and for longer each time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::protocol::NodeId;

/// A node is judged by the time since the first of its last so many faults.
const FAULTS: usize = 3;
const FIRST_BAN: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Probation {
    /// All the time that has gone into steps that count.
    useful: Duration,
    records: BTreeMap<NodeId, Record>,
}

#[derive(Default)]
struct Record {
    /// When each fault was, and the job's useful time by then.
    faults: Vec<(Instant, Duration)>,
    out_until: Option<Instant>,
    bans: u32,
}

impl Probation {
    pub fn credit(&mut self, useful: Duration) {
        self.useful += useful;
    }

    /// Takes note of a fault. Returns whether the node's faults cost more than its absence would, in which steps take
    /// `slowdown` times as long.
    pub fn blame(&mut self, node: &NodeId, slowdown: f64, now: Instant) -> bool {
        let faults = &mut self.records.entry(node.clone()).or_default().faults;
        faults.push((now, self.useful));
        faults.drain(..faults.len().saturating_sub(FAULTS));
        let (since, useful_then) = faults[0];
        faults.len() == FAULTS && (self.useful - useful_then).mul_f64(slowdown) < now - since
    }

    /// Returns for how long.
    pub fn ban(&mut self, node: &NodeId, now: Instant) -> Duration {
        let record = self.records.entry(node.clone()).or_default();
        let time = FIRST_BAN * 2_u32.pow(record.bans.min(10));
        *record = Record { faults: Vec::new(), out_until: Some(now + time), bans: record.bans + 1 };
        time
    }

    pub fn leaves_out(&self, node: &NodeId, now: Instant) -> bool {
        self.records.get(node).and_then(|record| record.out_until).is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str) -> NodeId {
        NodeId { index: 1, name: name.into() }
    }

    #[test]
    fn a_node_is_judged_by_what_its_faults_cost_and_what_it_brings() {
        // Each fault costs 30 s.
        let verdicts = |between: u64, slowdown| {
            let (mut probation, start) = (Probation::default(), Instant::now());
            [1, 2, 3, 4].map(|fault| {
                probation.credit(Duration::from_secs(between - 30));
                probation.blame(&node("a"), slowdown, start + Duration::from_secs(fault * between))
            })
        };
        assert_eq!(verdicts(100, 4.0 / 3.0), [false, false, true, true]);
        assert_eq!(verdicts(100, 2.0), [false; 4]);
        assert_eq!(verdicts(3600, 4.0 / 3.0), [false; 4]);
    }

    #[test]
    fn a_ban_ends_doubles_and_spares_a_replacement_on_another_machine() {
        let (mut probation, start) = (Probation::default(), Instant::now());
        let time = probation.ban(&node("a"), start);
        let is_out = |name, after| probation.leaves_out(&node(name), start + after);
        assert_eq!([is_out("a", time / 2), is_out("b", time / 2), is_out("a", time)], [true, false, false]);
        assert_eq!(probation.ban(&node("a"), start + time), 2 * time);
    }
}
