/* Finding the parts of a bundle's file. */
#include "runtime/bundle.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t mixed(uint64_t sum, uint64_t word) {
  sum = (sum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
  return sum ^ sum >> 29;
}

/* It has to keep up with memory, which a digest does not. Each step is a bijection, so a change
 * within one word always shows. */
uint64_t sf_bundle_checksum(sf_blob file) {
  const uint64_t *words = (const uint64_t *)file.data;
  size_t count =
      (file.size - sizeof(sf_stored_trailer) + offsetof(sf_stored_trailer, checksum)) / 8;
  uint64_t a = 1, b = 2, c = 3, d = 4;
  size_t i = 0;
  for (; i + 4 <= count; i += 4) {
    a = mixed(a, words[i]), b = mixed(b, words[i + 1]);
    c = mixed(c, words[i + 2]), d = mixed(d, words[i + 3]);
  }
  for (; i < count; i++) a = mixed(a, words[i]);
  return mixed(mixed(mixed(mixed(count, a), b), c), d);
}

int64_t sf_weight_extent(const sf_stored_weight *weight) {
  int64_t extent = 1, reach;
  bool is_empty = false;
  if (weight->rank > SF_STORED_RANK) return -1;
  for (uint32_t axis = 0; axis < weight->rank; axis++) {
    is_empty |= !weight->sizes[axis];
    if (weight->sizes[axis] < 0 || weight->strides[axis] < 0 ||
        __builtin_mul_overflow(sf_max(weight->sizes[axis] - 1, 0), weight->strides[axis], &reach) ||
        __builtin_add_overflow(extent, reach, &extent))
      return -1;
  }
  return is_empty ? 0 : extent;
}

/* NULL unless the span is within the file, and is a whole number of aligned items. */
static const void *find(sf_blob file, sf_stored_span span, size_t item_bytes) {
  bool is_sound = span.offset <= file.size && span.bytes <= file.size - span.offset &&
                  span.bytes % item_bytes == 0 && span.offset % sf_min((int)item_bytes, 8) == 0;
  return is_sound ? file.data + span.offset : NULL;
}

static const char *find_text(sf_blob file, sf_stored_span span) {
  const char *text = find(file, span, 1);
  return text && span.bytes && !text[span.bytes - 1] ? text : NULL;
}

static bool is_sound_weight(sf_blob file, const sf_stored_weight *weight) {
  if (weight->dtype >= SF_DTYPE_COUNT) return false;
  size_t bytes = (size_t)sf_dtype_bytes((sf_dtype)weight->dtype);
  return find(file, weight->data, bytes) &&
         (int64_t)(weight->data.bytes / bytes) == sf_weight_extent(weight);
}

bool sf_select_case(sf_bundle *bundle, int position) {
  sf_blob file = bundle->file;
  const sf_stored_case *own = find(file, bundle->trailer->cases, sizeof *own);
  own += position;
  bundle->graph = find_text(file, own->graph);
  bundle->weights = find(file, own->weights, sizeof *bundle->weights);
  bundle->images = find(file, own->images, sizeof *bundle->images);
  if (!bundle->graph || !bundle->weights || !bundle->images || own->weights.bytes > INT32_MAX ||
      own->images.bytes > INT32_MAX)
    return false;
  bundle->weight_count = (int)(own->weights.bytes / sizeof *bundle->weights);
  bundle->image_count = (int)(own->images.bytes / sizeof *bundle->images);
  for (int i = 0; i < bundle->weight_count; i++)
    if (!is_sound_weight(file, &bundle->weights[i]) ||
        (i && bundle->weights[i].input <= bundle->weights[i - 1].input))
      return false;
  for (const sf_stored_image *image = bundle->images; image < bundle->images + bundle->image_count;
       image++)
    if (!find(file, image->archive, 8) || image->target[sizeof image->target - 1]) return false;
  return bundle->image_count;
}

static bool find_parts(sf_bundle *bundle) {
  sf_stored_span cases = bundle->trailer->cases;
  bundle->notes = find_text(bundle->file, bundle->trailer->notes);
  if (!bundle->notes || !find(bundle->file, cases, sizeof(sf_stored_case)) ||
      cases.bytes > SF_MOST_CASES * sizeof(sf_stored_case))
    return false;
  bundle->case_count = (int)(cases.bytes / sizeof(sf_stored_case));
  for (int i = bundle->case_count - 1; i >= 0; i--)
    if (!sf_select_case(bundle, i)) return false;
  return bundle->case_count;
}

static bool starts_as_bundle(sf_blob file) {
  size_t length = strlen(SF_BUNDLE_START);
  return file.size >= 8 + length && !memcmp(file.data + 8, SF_BUNDLE_START, length);
}

sf_status sf_read_bundle(sf_blob file, sf_bundle *out_bundle, sf_error *err) {
  sf_stored_trailer last = {0};
  if (file.size >= sizeof last) memcpy(&last, file.data + file.size - sizeof last, sizeof last);
  if (memcmp(last.magic, SF_BUNDLE_MAGIC, sizeof last.magic) != 0)
    return sf_fail(err, SF_ERR_INVALID, "%s",
                   starts_as_bundle(file)
                       ? "it is truncated, or its end is damaged. Copy or export it again."
                       : "it is not a bundle. Write one with sf.export or sf_export.");
  if (last.version > SF_BUNDLE_VERSION)
    return sf_fail(err, SF_ERR_INVALID,
                   "it is in version %" PRIu32 " of the format, which is newer than this release's "
                   "%d. Upgrade Shapefuse, or export it again with this release.",
                   last.version, SF_BUNDLE_VERSION);
  if (last.version && file.size % 8 == 0 && last.checksum == sf_bundle_checksum(file)) {
    *out_bundle =
        (sf_bundle){.file = file, .trailer = (const void *)(file.data + file.size - sizeof last)};
    if (find_parts(out_bundle)) return SF_OK;
  }
  return sf_fail(err, SF_ERR_INVALID,
                 "it is damaged, or was altered after its export. Copy or export it again.");
}

bool sf_is_bundle(const char *path) {
  char start[8 + sizeof SF_BUNDLE_START];
  struct stat about; /* to open a pipe would disturb its writer */
  int file = !stat(path, &about) && S_ISREG(about.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return false;
  ssize_t got = read(file, start, sizeof start);
  close(file);
  return got > 0 && starts_as_bundle((sf_blob){start, (size_t)got});
}
