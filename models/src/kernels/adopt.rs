//! Decides at start-up which fast paths a run may use.

use burn::tensor::Device;

use super::Kernels;
use super::compare::{Family, Trial};
use crate::Stage;

/// Takes each family from what `offer` gives for it, if that agrees with the twins at the sizes of all `stages`, and
/// otherwise keeps the twins. Returns a warning for each of the latter. `failure` is asked after each trial whether a
/// launch has failed.
pub fn adopt(
    offer: impl Fn(Family) -> Result<Kernels, String>,
    failure: impl Fn() -> Option<String>,
    device: &Device,
    stages: &[Stage],
    tf32: bool,
) -> (Kernels, Vec<String>) {
    let checked = |family| -> Result<Kernels, String> {
        let kernels = Kernels::PLAIN.taking(family, offer(family)?);
        for &Stage { dim, heads, dtype } in stages {
            let outcome = Trial { kernels, device: device.clone(), dtype, dim, heads, tf32 }.run(family);
            failure().map_or(outcome, Err)?;
        }
        Ok(kernels)
    };
    let (mut kernels, mut warnings) = (Kernels::PLAIN, Vec::new());
    for family in Family::ALL {
        match checked(family) {
            Ok(fast) => kernels = kernels.taking(family, fast),
            Err(fault) => {
                warnings.push(format!("fused {}: {fault}; the plain twins run instead, and slower", family.name()));
            }
        }
    }
    (kernels, warnings)
}

impl Kernels {
    fn taking(self, family: Family, from: Kernels) -> Kernels {
        match family {
            Family::Products => Kernels { products: from.products, ..self },
            Family::Rows => Kernels { rows: from.rows, ..self },
            Family::Attention => Kernels { attention: from.attention, ..self },
            Family::Optimizer => Kernels { optimizer: from.optimizer, ..self },
        }
    }
}
