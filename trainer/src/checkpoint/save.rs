//! The ranks take turns to upload a checkpoint's files, in the background.

use std::sync::Arc;
use std::thread::JoinHandle;

use lockstep_dataset::Store;
use lockstep_models::values;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::{Entry, File, Progress, Share, key, sha256};
use crate::replica::Part;
use crate::{Activity, Error, Event, Layout, Replica, Result, Supervisor};

pub struct Saver {
    store: Store,
    supervisor: Arc<dyn Supervisor>,
    upload: Option<JoinHandle<()>>,
}

/// One part of one bucket, on the host. It becomes one file.
struct Snapshot {
    part: Part,
    bucket: usize,
    values: Vec<f32>,
}

impl Saver {
    pub fn new(store: &Store, supervisor: &Arc<dyn Supervisor>) -> Self {
        Self { store: store.clone(), supervisor: supervisor.clone(), upload: None }
    }

    /// All ranks must call this together. It first waits for the upload before, so that memory stays bounded.
    pub fn save(&mut self, replica: &Replica, progress: &Progress) -> Result<()> {
        self.finish();
        let files = (0..replica.layout.buckets.len()).flat_map(|bucket| Part::ALL.map(|part| (bucket, part)));
        let (mut mine, mut weights) = (Vec::new(), crc32fast::Hasher::new());
        for (index, (bucket, part)) in files.enumerate() {
            let whole = replica.whole(part, bucket)?;
            let is_mine = index % replica.link.ranks == replica.link.rank;
            let values = if is_mine || part == Part::Weights { values(whole) } else { continue };
            if part == Part::Weights {
                weights.update(bytemuck::cast_slice(&values));
            }
            mine.extend(is_mine.then_some(Snapshot { part, bucket, values }));
        }
        let (store, supervisor) = (self.store.clone(), self.supervisor.clone());
        let (layout, progress) = (replica.layout.clone(), progress.clone());
        self.upload = Some(std::thread::spawn(move || {
            let files = mine.into_iter().map(|snapshot| snapshot.upload(&layout, &store, progress.step));
            supervisor.report(match files.inspect(|_| supervisor.progressed()).collect() {
                Ok(files) => Event::Saved(Share { progress, replica: weights.finalize(), files }),
                Err(error) => Event::Failed(Error::into(error)),
            });
        }));
        Ok(())
    }

    /// Waits for the upload in flight, whose outcome goes to the supervisor.
    pub fn finish(&mut self) {
        self.supervisor.begin(Activity::Saving);
        if let Some(Err(panic)) = self.upload.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

impl Snapshot {
    fn upload(self, layout: &Layout, store: &Store, step: u64) -> Result<File> {
        let (mut views, mut tensors) = (Vec::new(), Vec::new());
        for &member in &layout.buckets[self.bucket].members {
            let (name, shape) = (&layout.parameters[member].name, &layout.parameters[member].shape);
            let bytes = bytemuck::cast_slice(&self.values[layout.place(member).1]);
            views.push((name, TensorView::new(Dtype::F32, shape.clone(), bytes).expect("the layout has the shape")));
            let sha256 = (self.part == Part::Weights).then(|| sha256(bytes));
            tensors.push(Entry { name: name.clone(), shape: shape.clone(), sha256 });
        }
        let bytes = safetensors::serialize(views, None).expect("the views are whole");
        let (size, sha256) = (bytes.len() as u64, sha256(&bytes));
        // With the hash in the name, a job that has lost the run cannot overwrite its successor's files.
        let name = format!("{}-{:03}-{}.safetensors", self.part.name(), self.bucket, &sha256[..8]);
        store.put(&key(step, &name), bytes.into())?;
        Ok(File { name, part: self.part, size, sha256, tensors })
    }
}
