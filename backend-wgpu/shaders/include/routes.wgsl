// What the kernels of Experts tell each other. A pair is one row's choice of one expert, and is
// numbered row * chosen + choice. There are no more tiles than pairs, so one array has three lists.

struct Route {
    // Of the pair with this number.
    expert: u32,
    weight: f32,
    // The pair at this place, once they are sorted by expert.
    sorted: u32,
    // The places in the tile with this number, which have one expert.
    tile_start: u32,
    tile_rows: u32,
}
