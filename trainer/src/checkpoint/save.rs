//! The ranks take turns to upload a checkpoint's files, in the background.

use std::sync::Arc;
use std::thread::JoinHandle;

use burn::tensor::{StreamId, Tensor};
use bytes::Bytes;
use lockstep_dataset::Store;
use lockstep_models::{Parameter, values};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::shares::assemble;
use super::{Entry, File, Progress, Share, Shelf, sha256};
use crate::replica::{Bucket, Part, Pending};
use crate::{Activity, Error, Event, Layout, Replica, Result, Supervisor};

pub struct Saver {
    store: Store,
    supervisor: Arc<dyn Supervisor>,
    upload: Option<JoinHandle<()>>,
    /// The GPU stream on which all uploads read.
    stream: StreamId,
}

/// One part of one bucket, still on its device.
enum Held {
    /// Every rank has them, and says whether it is the one to upload them.
    Weights(Box<Tensor<1>>, bool),
    Divided(Pending<Option<Tensor<1>>>),
}

impl Held {
    /// Adds all weights to `checksum`, by which the ranks' copies are compared.
    fn into_mine(self, checksum: &mut crc32fast::Hasher) -> Result<Option<Vec<f32>>> {
        match self {
            Held::Divided(gathered) => Ok(gathered.wait()?.map(values)),
            Held::Weights(weights, is_mine) => {
                let weights = values(*weights);
                checksum.update(bytemuck::cast_slice(&weights));
                Ok(is_mine.then_some(weights))
            }
        }
    }
}

/// One part of one bucket, on the host. It becomes one file.
struct Snapshot {
    part: Part,
    bucket: usize,
    values: Vec<f32>,
}

impl Saver {
    pub fn new(store: &Store, supervisor: &Arc<dyn Supervisor>) -> Self {
        Self { store: store.clone(), supervisor: supervisor.clone(), upload: None, stream: StreamId::allocate() }
    }

    /// All ranks must call this together. It only holds on to the tensors as they are, and the thread that it starts
    /// does the rest. It first waits for the upload before, so that memory stays bounded.
    pub fn save(&mut self, replica: &Replica, progress: &Progress, shelves: Vec<Shelf>) {
        self.finish();
        let (rank, ranks) = (replica.link.rank, replica.link.ranks);
        let files = (0..replica.layout.buckets.len())
            .flat_map(|bucket| replica.parts().into_iter().map(move |part| (bucket, part)));
        let held = files.enumerate().map(|(index, (bucket, part))| {
            let held = match part {
                Part::Weights => Held::Weights(replica.masters[bucket].clone().into(), index % ranks == rank),
                _ => Held::Divided(replica.gather_part(part, bucket, index % ranks)),
            };
            (bucket, part, held)
        });
        let (held, store, supervisor) = (held.collect::<Vec<_>>(), self.store.clone(), self.supervisor.clone());
        let (layout, progress, stream) = (replica.layout.clone(), progress.clone(), self.stream);
        let upload = move || {
            let (mut files, mut weights) = (Vec::new(), crc32fast::Hasher::new());
            let outcome = held.into_iter().try_for_each(|(bucket, part, held)| {
                if let Some(values) = held.into_mine(&mut weights)? {
                    files.push(Snapshot { part, bucket, values }.upload(&layout, &store, &shelves, progress.step)?);
                    supervisor.progressed();
                }
                Ok(())
            });
            supervisor.report(match outcome {
                Ok(()) => Event::Saved(Share { progress, replica: weights.finalize(), files, shelves }),
                Err(error) => Event::Failed(Error::into(error)),
            });
        };
        self.upload = Some(std::thread::spawn(move || stream.executes(upload)));
    }

    /// Waits for the upload in flight, whose outcome goes to the supervisor.
    pub fn finish(&mut self) {
        self.supervisor.begin(Activity::Saving);
        if let Some(Err(panic)) = self.upload.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

/// For the supervisor, before any rank starts. It asks for each parameter's values once.
pub fn save_first_weights(
    store: &Store,
    layout: &Layout,
    mut values_of: impl FnMut(&Parameter) -> Result<Vec<f32>>,
) -> Result<()> {
    Shelf::Init.delete(store, 0)?;
    let (mut files, shelves) = (Vec::new(), vec![Shelf::Init]);
    for (bucket, Bucket { members, .. }) in layout.buckets.iter().enumerate() {
        let mut values = Vec::new();
        for &member in members {
            values.resize(layout.place(member).1.start, 0.0);
            values.extend(values_of(&layout.parameters[member])?);
        }
        files.push(Snapshot { part: Part::Weights, bucket, values }.upload(layout, store, &shelves, 0)?);
    }
    assemble(vec![Share { progress: Progress::default(), replica: 0, files, shelves }])[0].commit(store)
}

impl Snapshot {
    fn upload(self, layout: &Layout, store: &Store, shelves: &[Shelf], step: u64) -> Result<File> {
        let (mut views, mut tensors) = (Vec::new(), Vec::new());
        for &member in &layout.buckets[self.bucket].members {
            let (name, shape) = (&layout.parameters[member].name, &layout.parameters[member].shape);
            let bytes = bytemuck::cast_slice(&self.values[layout.place(member).1]);
            views.push((name, TensorView::new(Dtype::F32, shape.clone(), bytes).expect("the layout has the shape")));
            let sha256 = (self.part == Part::Weights).then(|| sha256(bytes));
            tensors.push(Entry { name: name.clone(), shape: shape.clone(), sha256 });
        }
        let bytes = Bytes::from(safetensors::serialize(views, None).expect("the views are whole"));
        let (size, sha256) = (bytes.len() as u64, sha256(&bytes));
        // With the hash in the name, a job that has lost the run cannot overwrite its successor's files.
        let name = format!("{}-{:03}-{}.safetensors", self.part.name(), self.bucket, &sha256[..8]);
        shelves.iter().try_for_each(|shelf| store.put(&shelf.key(step, &name), bytes.clone()))?;
        Ok(File { name, part: self.part, size, sha256, tensors })
    }
}
