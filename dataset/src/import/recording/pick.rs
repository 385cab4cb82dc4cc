//! A feature, or some of its columns.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

#[derive(Clone, PartialEq, Serialize)]
pub struct Pick {
    pub feature: String,
    /// It ends at `usize::MAX` if it goes to the feature's last column, which only the tables tell.
    pub columns: Range<usize>,
}

impl Pick {
    pub fn whole(feature: &str) -> Pick {
        Pick { feature: feature.into(), columns: 0..usize::MAX }
    }

    pub fn join<'a>(picks: impl IntoIterator<Item = &'a Pick>, separator: &str) -> String {
        Vec::from_iter(picks.into_iter().map(Pick::to_string)).join(separator)
    }

    /// Its columns in a feature of that width. `None` if that has too few.
    pub fn within(&self, width: usize) -> Option<Range<usize>> {
        let end = if self.columns.end == usize::MAX { width } else { self.columns.end };
        Some(self.columns.start..end).filter(|columns| !columns.is_empty() && end <= width)
    }
}

impl fmt::Display for Pick {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (feature, Range { start, end }) = (&self.feature, &self.columns);
        match (start, *end) {
            (0, usize::MAX) => write!(f, "{feature}"),
            (_, usize::MAX) => write!(f, "{feature}[{start}:]"),
            _ if start + 1 == *end => write!(f, "{feature}[{start}]"),
            _ => write!(f, "{feature}[{start}-{}]", end - 1),
        }
    }
}
