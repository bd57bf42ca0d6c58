// From score maps to labels in frame coordinates, inside each face's box.

// As in rtparse/core/geometry.py.
#define MAX_FACE_U 2.0f
#define MAX_FACE_V 4.0f

struct DewarpFace {
    const float* scores;
    uint8* labels;  // covers `box`
    float face_from_frame[6];
    Box box;
};

// The scores start with the dense maps, then the part maps, then each part map's box.
struct ScoreLayout {
    int dense_size, dense_count, part_size, part_count;
    uint8 class_ids[256];  // of each dense map, then of each part map
};

// A bilinear sample of a size x size map, which is zero outside.
__device__ inline float sample_score(const float* map, int size, float x, float y) {
    int left = (int)floorf(x), top = (int)floorf(y);
    float sum = 0.0f;
    for (int row = top; row <= top + 1; row++)
        for (int column = left; column <= left + 1; column++)
            if (row >= 0 && column >= 0 && row < size && column < size)
                sum += (1.0f - fabsf(x - column)) * (1.0f - fabsf(y - row)) * map[row * size + column];
    return sum;
}

struct DenseSample {
    int map;           // the map with the highest score, or -1 if the background's is higher
    float foreground;  // the sum of the scores
    float u, v;        // warped coordinates
};

__device__ inline DenseSample classify_dense(
    const DewarpFace* face, const ScoreLayout* layout, int column, int row) {
    const float* m = face->face_from_frame;
    float u = m[0] * column + m[1] * row + m[2], v = m[3] * column + m[4] * row + m[5];
    if (fabsf(u) > MAX_FACE_U || fabsf(v) > MAX_FACE_V) return {-1, 0.0f, 0.0f, 0.0f};
    DenseSample sample = {-1, 0.0f, tanhf(u), tanhf(v)};
    int size = layout->dense_size;
    float x = clamp_float((sample.u + 1.0f) * size / 2 - 0.5f, 0.0f, size - 1.0f);
    float y = clamp_float((sample.v + 1.0f) * size / 2 - 0.5f, 0.0f, size - 1.0f);
    float highest = 0.0f;
    for (int map = 0; map < layout->dense_count; map++) {
        float score = sample_score(face->scores + map * size * size, size, x, y);
        sample.foreground += score;
        if (score > highest) highest = score, sample.map = map;
    }
    if (highest <= 1.0f - sample.foreground) sample.map = -1;
    return sample;
}

// The class at warped coordinates (u, v) inside the face: skin, or a part with a higher score.
__device__ inline int classify_part(
    const DewarpFace* face, const ScoreLayout* layout, float u, float v) {
    int size = layout->part_size;
    const float* maps = face->scores + layout->dense_count * layout->dense_size * layout->dense_size;
    float skin_score = 1.0f, highest = 0.0f;
    int best_part = 0;
    for (int part = 0; part < layout->part_count; part++) {
        const float* box = maps + layout->part_count * size * size + 4 * part;
        float x = (u - box[0]) * size / (box[2] - box[0]) - 0.5f;
        float y = (v - box[1]) * size / (box[3] - box[1]) - 0.5f;
        float score = sample_score(maps + part * size * size, size, x, y);
        skin_score -= score;
        if (score > highest) highest = score, best_part = part;
    }
    return layout->class_ids[highest > skin_score ? layout->dense_count + best_part : 0];
}

// Writes each face's labels. A pixel that several faces label goes to the one with the highest
// foreground score, or on a tie to the first. A thread for each pixel of each face's box.
extern "C" __global__ void dewarp_labels(
    const DewarpFace* faces, int face_count, const ScoreLayout* layout) {
    const DewarpFace* face = faces + THREAD_Z;
    int column = face->box.x0 + THREAD_X, row = face->box.y0 + THREAD_Y;
    if (!contains_pixel(face->box, column, row)) return;
    // One call site for every face, so that all threads of a pixel round alike and agree.
    DenseSample best = {-1, 0.0f, 0.0f, 0.0f};
    int best_index = -1;
    for (int index = 0; index < face_count; index++) {
        if (!contains_pixel(faces[index].box, column, row)) continue;
        DenseSample sample = classify_dense(faces + index, layout, column, row);
        if (sample.map >= 0 && sample.foreground > best.foreground) best = sample, best_index = index;
    }
    int label = 0;
    if (best_index == THREAD_Z)
        label = best.map ? layout->class_ids[best.map] : classify_part(face, layout, best.u, best.v);
    face->labels[get_pixel_index(face->box, column, row)] = label;
}
