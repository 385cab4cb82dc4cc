//! What a leader without ranks does next.

#[derive(Debug, PartialEq)]
pub enum Action {
    Stop,
    /// Bring the snapshot into the store, before more nodes go.
    Rescue,
    Start,
    /// Also whether another supervisor may take over meanwhile.
    Wait {
        yields: bool,
    },
}

/// All that its move depends on.
#[derive(Clone, Copy, Default)]
pub struct Situation {
    pub stopping: bool,
    /// Whether the caches may hold a later step than the store.
    pub may_be_ahead: bool,
    /// Whether a follower has been signalled.
    pub has_leaving: bool,
    /// Whether the wait for a replacement is still on.
    pub awaits_more: bool,
    /// Numbers of supervisors.
    pub present: usize,
    pub missing: usize,
    pub fewest: usize,
}

impl Situation {
    pub fn next_action(self) -> Action {
        let is_stuck = self.present < self.fewest && !self.awaits_more;
        match self {
            Situation { stopping: true, .. } => Action::Stop,
            Situation { may_be_ahead: true, has_leaving, .. } if has_leaving || is_stuck => Action::Rescue,
            Situation { awaits_more: false, .. } if !is_stuck => Action::Start,
            _ => Action::Wait { yields: is_stuck && self.missing >= self.fewest },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_yields_only_to_a_side_that_could_go_on_when_its_own_cannot() {
        let of_four = |present, fewest| Situation { present, missing: 4 - present, fewest, ..Situation::default() };
        assert_eq!([of_four(2, 2), of_four(3, 3)].map(Situation::next_action), [Action::Start, Action::Start]);
        assert_eq!(of_four(1, 2).next_action(), Action::Wait { yields: true });
        assert_eq!(of_four(2, 3).next_action(), Action::Wait { yields: false });
        assert_eq!(Situation { awaits_more: true, ..of_four(1, 2) }.next_action(), Action::Wait { yields: false });
        assert_eq!(Situation { may_be_ahead: true, ..of_four(1, 2) }.next_action(), Action::Rescue);
        assert_eq!(Situation { may_be_ahead: true, ..of_four(3, 2) }.next_action(), Action::Start);
    }
}
