//! Tensors on CPUs, over the built-in TCP collective or MPI.

use std::time::Duration;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use lockstep_collective::{Piece, Result, Secret, TcpListener, TcpMesh, Transport};
use lockstep_models::Blank;

use crate::replica::Flat;
use crate::{Seat, Supervisor};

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
}
