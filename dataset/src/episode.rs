//! An episode at 20 Hz, on its way into a dataset.

use half::f16;

/// Half an hour. An episode is held in memory whole, at about 50 kB a frame.
pub(crate) const MAX_FRAMES: usize = 36_000;

pub(crate) struct Episode {
    pub id: u64,
    pub task: String,
    pub later_tasks: Vec<(usize, String)>,
    pub origin: Option<String>,
    pub state: Series<f32>,
    pub action: Series<f32>,
    pub touch: Option<Series<f32>>,
    /// No sample starts at a frame that has none, so an episode that is cut off needs no padded actions.
    pub latent: Series<f16>,
    /// One JPEG a frame for a held-out episode, else empty.
    pub head_camera: Vec<Vec<u8>>,
}

impl Episode {
    pub fn frames(&self) -> usize {
        self.state.len()
    }
}

/// Rows of equal width, one after another.
pub(crate) struct Series<T> {
    pub width: usize,
    pub values: Vec<T>,
}

impl<T: Copy> Series<T> {
    pub fn new(width: usize) -> Series<T> {
        Series { width, values: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [T]> {
        self.values.chunks_exact_mut(self.width)
    }

    pub fn row(&self, index: usize) -> &[T] {
        &self.values[index * self.width..][..self.width]
    }

    /// `count` rows from `anchor + offset` on. Rows outside the series repeat its first or last one.
    pub fn window(&self, anchor: usize, offset: isize, count: usize) -> Vec<T> {
        self.select((anchor..anchor + count).map(|row| row.saturating_add_signed(offset).min(self.len() - 1))).values
    }

    pub fn select(&self, rows: impl ExactSizeIterator<Item = usize>) -> Series<T> {
        let mut values = Vec::with_capacity(rows.len() * self.width);
        rows.for_each(|row| values.extend_from_slice(self.row(row)));
        Series { width: self.width, values }
    }
}
