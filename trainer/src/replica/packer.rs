//! From each parameter's gradient to whole buckets, each as soon as its last gradient has come.

use std::sync::{Arc, Mutex};

use burn::tensor::{Device, Tensor};
use lockstep_models::GradientSink;

use super::layout::Layout;

/// For one micro-batch. Buckets close in one order on every rank, whatever order their gradients arrive in.
#[derive(Clone)]
pub struct Packer {
    layout: Arc<Layout>,
    device: Device,
    arrived: Vec<Option<Tensor<1>>>,
    next_bucket: usize,
}

impl Packer {
    pub fn new(layout: &Arc<Layout>, device: &Device) -> Self {
        let arrived = vec![None; layout.parameters.len()];
        Self { layout: layout.clone(), device: device.clone(), arrived, next_bucket: 0 }
    }

    /// Gives `deliver` the buckets that `backward` fills. After the `last` one, what has not come is zero.
    pub fn during<T>(
        &mut self,
        last: bool,
        deliver: impl Fn(Tensor<1>) + Clone + Send + Sync + 'static,
        backward: impl FnOnce(&GradientSink) -> T,
    ) -> T {
        let shared = Arc::new(Mutex::new(std::mem::replace(self, Packer::new(&self.layout, &self.device))));
        let (packer, early) = (shared.clone(), deliver.clone());
        let sink: GradientSink = Arc::new(move |parameter, gradient: Tensor<1>| {
            let mut packer = packer.lock().expect("a panic ends the rank");
            packer.arrived[parameter] =
                Some(if packer.layout.frozen[parameter] { gradient.zeros_like() } else { gradient });
            std::iter::from_fn(|| packer.close(false)).for_each(&early);
        });
        let output = backward(&sink);
        std::mem::swap(self, &mut shared.lock().expect("a panic ends the rank"));
        std::iter::from_fn(|| self.close(last)).for_each(deliver);
        output
    }

    fn close(&mut self, even_with_gaps: bool) -> Option<Tensor<1>> {
        let is_full = |members: &[usize]| members.iter().all(|&member| self.arrived[member].is_some());
        let bucket =
            self.layout.buckets.get(self.next_bucket).filter(|bucket| even_with_gaps || is_full(&bucket.members))?;
        self.next_bucket += 1;
        Some(self.layout.pack(bucket, &self.device, |member| self.arrived[member].take()))
    }
}
