//! Streams, events and graphs.

use std::sync::Arc;

use everyarch_emulator_device::{Code, Context, Error, Event, Graph, Handles, Result, Stream};

use super::context::current;
use super::{Out, check_flags, put};

const STREAM_LEGACY: usize = 1;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
/// Freeing on launch and using node priorities: neither concerns a captured list of kernels.
const INSTANTIATE_FLAGS: u64 = 1 | 8;

static STREAMS: Handles<Stream> = Handles::new("stream");
static EVENTS: Handles<Event> = Handles::new("event");
static GRAPHS: Handles<Graph> = Handles::new("graph");
static EXECUTABLES: Handles<Graph> = Handles::new("executable graph");

/// A stream of the current context.
pub(super) fn stream(handle: usize) -> Result<Arc<Stream>> {
    stream_of(&*current()?, handle)
}

pub(super) fn stream_of(context: &Context, handle: usize) -> Result<Arc<Stream>> {
    let stream = if handle <= STREAM_LEGACY { context.default_stream() } else { STREAMS.get(handle)? };
    if !context.owns(&stream) {
        return Err(Error::violation(Code::INVALID_HANDLE, "the stream is not the current context's"));
    }
    Ok(stream)
}

fn event(handle: usize) -> Result<Arc<Event>> {
    current()?;
    EVENTS.get(handle)
}

driver_calls! {
    fn cuStreamCreateWithPriority(handle: Out<usize>, flags: u32, _priority: i32) {
        check_flags(flags, STREAM_NON_BLOCKING)?;
        put(handle, STREAMS.insert(current()?.create_stream(flags & STREAM_NON_BLOCKING == 0)))
    }

    fn cuStreamDestroy_v2(handle: usize) {
        stream(handle)?;
        STREAMS.remove(handle).map(|stream| stream.destroy())
    }

    fn cuStreamSynchronize(handle: usize) {
        stream(handle)?.synchronize()
    }

    fn cuStreamWaitEvent(handle: usize, awaited: usize, flags: u32) {
        check_flags(flags, 0)?;
        event(awaited)?.hold_back(&stream(handle)?)
    }

    fn cuEventCreate(handle: Out<usize>, flags: u32) {
        check_flags(flags, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)?;
        put(handle, EVENTS.insert(Event::new(&*current()?, flags & EVENT_DISABLE_TIMING == 0)))
    }

    fn cuEventDestroy_v2(handle: usize) {
        current()?;
        EVENTS.remove(handle).map(drop)
    }

    fn cuEventRecord(handle: usize, on: usize) {
        event(handle)?.record(&stream(on)?)
    }

    fn cuEventSynchronize(handle: usize) {
        event(handle)?.synchronize()
    }

    fn cuEventQuery(handle: usize) {
        event(handle)?.query()
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) {
        put(milliseconds, event(end)?.milliseconds_since(&*event(start)?)?)
    }

    fn cuStreamBeginCapture_v2(handle: usize, mode: u32) {
        stream(handle)?.begin_capture(mode.try_into()?)
    }

    fn cuStreamEndCapture(handle: usize, graph: Out<usize>) {
        let captured = stream(handle)?.end_capture().map(|graph| GRAPHS.insert(graph));
        put(graph, captured.clone().unwrap_or(0))?;
        captured.map(drop)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, flags: u64) {
        current()?;
        check_flags(flags.try_into().unwrap_or(u32::MAX), INSTANTIATE_FLAGS as u32)?;
        put(executable, EXECUTABLES.insert(GRAPHS.get(graph)?))
    }

    fn cuGraphLaunch(executable: usize, on: usize) {
        stream(on)?.launch_graph(&*EXECUTABLES.get(executable)?)
    }

    fn cuGraphDestroy(graph: usize) {
        GRAPHS.remove(graph).map(drop)
    }

    fn cuGraphExecDestroy(executable: usize) {
        current()?;
        EXECUTABLES.remove(executable).map(drop)
    }
}
