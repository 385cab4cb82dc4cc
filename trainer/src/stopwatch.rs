//! Where a step's time goes. On a GPU the marks are events in its stream, so that taking them stalls nothing.

use std::collections::VecDeque;
use std::time::Instant;

use burn::tensor::Device;

#[derive(Clone, Copy)]
pub enum Phase {
    Data,
    Compute,
    /// What computing does not hide.
    Communication,
    Optimizer,
}

impl Phase {
    pub const NAMES: [&str; 4] = ["data", "compute", "communication", "optimizer"];
}

enum Mark {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Gpu(crate::hardware::cuda::Event),
}

impl Mark {
    fn now(device: &Device) -> Mark {
        match *device == Device::flex() {
            #[cfg(feature = "cuda")]
            false => Mark::Gpu(crate::hardware::cuda::Event::record(device)),
            _ => Mark::Host(Instant::now()),
        }
    }

    /// `None` until the device has got here.
    fn seconds_since(&self, earlier: &Mark) -> Option<f64> {
        match (self, earlier) {
            (Mark::Host(now), Mark::Host(earlier)) => Some((*now - *earlier).as_secs_f64()),
            #[cfg(feature = "cuda")]
            (Mark::Gpu(now), Mark::Gpu(earlier)) => now.seconds_since(earlier),
            #[cfg(feature = "cuda")]
            _ => unreachable!("a stopwatch has one device"),
        }
    }
}

pub struct Stopwatch {
    device: Device,
    /// Each with the phase that it ends.
    marks: VecDeque<(Option<Phase>, Mark)>,
}

impl Stopwatch {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), marks: VecDeque::new() }
    }

    /// The time since the last lap counts for nothing.
    pub fn start(&mut self) {
        self.marks.push_back((None, Mark::now(&self.device)));
    }

    /// The time since the last lap counts for `phase`.
    pub fn lap(&mut self, phase: Phase) {
        self.marks.push_back((Some(phase), Mark::now(&self.device)));
    }

    /// Each phase's seconds since the last call. Laps that a GPU has yet to finish are left for the next one.
    pub fn take(&mut self) -> [f64; 4] {
        let mut seconds = [0.0; 4];
        while let (Some((_, earlier)), Some((phase, mark))) = (self.marks.front(), self.marks.get(1))
            && let Some(lap) = mark.seconds_since(earlier)
        {
            phase.iter().for_each(|&phase| seconds[phase as usize] += lap);
            self.marks.pop_front();
        }
        seconds
    }
}
