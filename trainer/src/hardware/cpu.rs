//! Tensors on CPUs, over the built-in TCP collective or MPI.

use std::time::Duration;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use lockstep_collective::{Piece, Result, Secret, TcpListener, TcpMesh, Transport};
use lockstep_models::Blank;

use crate::replica::Flat;
use crate::{Seat, Supervisor};

/// 512 kB of each slice are added while they are in the cache. Fewer values would cost more in system calls and waits.
const AT_A_TIME: usize = 1 << 17;

/// Sends the first list, and receives into the second.
type Exchange = dyn FnMut(&[(usize, &[f32])], Vec<(usize, &mut [f32])>) -> Result<()> + Send;

struct InHostMemory(Box<Exchange>);

pub fn transport(
    exchange: impl FnMut(&[(usize, &[f32])], Vec<(usize, &mut [f32])>) -> Result<()> + Send + 'static,
) -> Box<dyn Transport<Flat>> {
    Box::new(InHostMemory(Box::new(exchange)))
}

pub fn over_tcp(
    seat: &Seat,
    secret: &str,
    timeout: Duration,
    supervisor: &dyn Supervisor,
) -> crate::Result<Box<dyn Transport<Flat>>> {
    let listener = TcpListener::bind(seat.address)?;
    let addresses = supervisor.meet(listener.address()?.to_string())?;
    let addresses: Vec<_> = addresses.iter().map(|text| text.parse().expect("every rank gave an address")).collect();
    Ok(over_mesh(listener.connect(seat.rank, &addresses, &Secret::new(secret), timeout)?))
}

pub fn over_mesh(mut mesh: TcpMesh) -> Box<dyn Transport<Flat>> {
    transport(move |sends, due| mesh.exchange(sends, due))
}

/// [`lockstep_collective::Buffer::concat_as_made`]. Each part is dropped before the next, which gets its memory.
pub fn concat_as_made(parts: impl Iterator<Item = Result<Flat>>, length: usize) -> Result<Flat> {
    let mut whole = Blank::new(length);
    let mut rest = whole.values();
    for part in parts {
        let part = primitive(part?);
        let part = in_place(&part);
        rest.split_off_mut(..part.len()).expect("there is room for all parts").copy_from_slice(part);
    }
    Ok(Flat(whole.into_tensor()))
}

fn primitive(flat: Flat) -> FloatTensor<Flex> {
    flat.0.try_into_primitive::<Flex>().expect("a constant on the CPU")
}

fn in_place(tensor: &FloatTensor<Flex>) -> &[f32] {
    tensor.as_slice().expect("flat f32")
}

impl InHostMemory {
    fn talk(&mut self, sends: Vec<(usize, Flat)>, receives: Vec<(usize, &mut [f32])>) -> Result<()> {
        let sends: Vec<_> = sends.into_iter().map(|(rank, flat)| (rank, primitive(flat))).collect();
        (self.0)(&sends.iter().map(|(rank, tensor)| (*rank, in_place(tensor))).collect::<Vec<_>>(), receives)
    }
}

impl Transport<Flat> for InHostMemory {
    fn exchange(&mut self, sends: Vec<(usize, Flat)>, due: &[(usize, usize)]) -> Result<Vec<Flat>> {
        let mut received: Vec<_> = due.iter().map(|&(_, length)| Blank::new(length)).collect();
        self.talk(sends, due.iter().zip(&mut received).map(|(&(rank, _), blank)| (rank, blank.values())).collect())?;
        Ok(received.into_iter().map(|filled| Flat(filled.into_tensor())).collect())
    }

    fn exchange_joined(&mut self, sends: Vec<(usize, Flat)>, pieces: Vec<Piece<Flat>>) -> Result<Flat> {
        let length = |piece: &Piece<Flat>| match piece {
            Piece::Kept(kept) => kept.0.dims()[0],
            Piece::Due { length, .. } => *length,
        };
        let mut whole = Blank::new(pieces.iter().map(length).sum());
        let (mut rest, mut receives) = (whole.values(), Vec::new());
        for piece in pieces {
            let place = rest.split_off_mut(..length(&piece)).expect("there is room for all pieces");
            match piece {
                Piece::Kept(kept) => place.copy_from_slice(in_place(&primitive(kept))),
                Piece::Due { rank, .. } => receives.push((rank, place)),
            }
        }
        self.talk(sends, receives)?;
        Ok(Flat(whole.into_tensor()))
    }

    fn values_at_a_time(&self) -> usize {
        AT_A_TIME
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use burn::tensor::Device;
    use lockstep_collective::{Communicator, Topology, TreeSum};
    use lockstep_models::{tensor, values};

    use super::*;

    #[test]
    fn long_slices_are_summed_along_the_tree() {
        let length = 3 * AT_A_TIME + 5;
        let slices = [0..AT_A_TIME, AT_A_TIME..AT_A_TIME, AT_A_TIME..length];
        let term = |rank: usize, index: usize| ((index + 7 * rank) as f32).sin();
        let expected: Vec<_> = (0..length).map(|index| term(0, index) + term(1, index) + term(2, index)).collect();
        let listeners = [(); 3].map(|()| TcpListener::bind(Ipv4Addr::LOCALHOST.into()).unwrap());
        let addresses = listeners.each_ref().map(|listener| listener.address().unwrap());
        let sum = |rank, listener: TcpListener| {
            let mesh = listener.connect(rank, &addresses, &Secret::new("job"), Duration::from_secs(120)).unwrap();
            let mut communicator = Communicator::new(Topology::new(rank, &[3]), over_mesh(mesh), true);
            let (mut mine, own) = (TreeSum::new(3), (0..length).map(|index| term(rank, index)).collect());
            mine.push(rank..rank + 1, Flat(tensor(own, [length], &Device::flex())));
            let slice = communicator.reduce_scatter(mine, 3, &slices).unwrap();
            values(communicator.all_gather(slice, &slices.each_ref().map(ExactSizeIterator::len)).unwrap().0)
        };
        std::thread::scope(|scope| {
            for (rank, listener) in listeners.into_iter().enumerate() {
                let (sum, expected) = (&sum, &expected);
                scope.spawn(move || assert!(sum(rank, listener) == *expected, "rank {rank}"));
            }
        });
    }
}
