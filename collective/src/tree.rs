//! The fixed order of additions.

use std::ops::Range;

use crate::Buffer;

/// Sums terms `0..total` along a binary tree: 0 with 1, 2 with 3, those two sums, and so on. Where `total` is not a
/// power of two, a node without a right child is just its left child.
///
/// It takes consecutive subtrees and adds them as far as the tree allows, so it holds at most two for each level.
pub struct TreeSum<B> {
    total: usize,
    subtrees: Vec<(Range<usize>, B)>,
}

impl<B: Buffer> TreeSum<B> {
    pub fn new(total: usize) -> Self {
        Self { total, subtrees: Vec::new() }
    }

    /// `sum` covers the terms `span`, which must be a whole subtree and follow the last one pushed.
    pub fn push(&mut self, mut span: Range<usize>, mut sum: B) {
        while let Some((left, earlier)) = self.subtrees.pop_if(|(left, _)| siblings(left, &span, self.total)) {
            (span, sum) = (left.start..span.end, earlier.add(sum));
        }
        self.subtrees.push((span, sum));
    }

    /// The sums of [`subtrees`] of everything pushed.
    pub(crate) fn into_sums(self) -> Vec<B> {
        self.subtrees.into_iter().map(|(_, sum)| sum).collect()
    }
}

fn siblings(left: &Range<usize>, right: &Range<usize>, total: usize) -> bool {
    let parent = 2 * left.len();
    left.start.is_multiple_of(parent) && right.end == total.min(left.start + parent)
}

/// The largest whole subtrees that together cover `span`, in order.
pub(crate) fn subtrees(span: Range<usize>, total: usize) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for term in span {
        let mut next = term..term + 1;
        while let Some(left) = found.pop_if(|left| siblings(left, &next, total)) {
            next.start = left.start;
        }
        found.push(next);
    }
    found
}
