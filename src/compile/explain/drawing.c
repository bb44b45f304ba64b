/* drawing.c: the graph, top to bottom in the order in which it runs.
 *
 * Each step is a band of rows. An input, or a view that no step computes, is drawn again in each
 * band that reads it, so that the weights of a large model add no long edge. */
#include "compile/explain/markup.h"

enum {
  BOX_WIDTH = 150,
  BOX_HEIGHT = 34,
  COLUMN_PITCH = BOX_WIDTH + 22,
  ROW_PITCH = BOX_HEIGHT + 16,
  MOST_COLUMNS = 3,
  GUTTER = 24, /* on the left, for more lanes */
  LANE_PITCH = 5,
  MOST_LANES = 6,
  BAND_HEAD = 26,
  BAND_WIDTH = MOST_COLUMNS * COLUMN_PITCH + 2,
  MOST_LETTERS = 23
};

typedef struct {
  int band; /* the last that it was put in, from 1 */
  int depth, row, x, y;
  bool is_slack; /* it could be higher up, so it is off the band's longest chain */
  bool is_computed;
} box;

typedef struct {
  int source_row, end_row;
} lane;

typedef struct {
  const sf_report *report;
  sf_arena *arena;
  sf_text bands, boxes; /* in the order of painting */
  box *places;
  int *first_output, *next_output; /* lists, one more than a position, by the node that is output */
  SF_LIST(int) members;            /* of the band being drawn, each after its operands */
  lane lanes[MOST_COLUMNS][MOST_LANES]; /* the last edge in each, on the left of each column */
  int band, row, y;
} drawing;

static void admit(drawing *self, int node) {
  const sf_report_node *shown = &self->report->nodes[node];
  box *place = &self->places[node];
  place->band = self->band;
  place->depth = 0;
  for (int i = 0; i < shown->operand_count; i++) {
    const box *from = &self->places[shown->operands[i]];
    if (from->band == self->band) place->depth = (int)sf_max(place->depth, from->depth + 1);
  }
  SF_PUSH(self->arena, self->members, node);
}

static int missing_operand(const drawing *self, int node) {
  const sf_report_node *shown = &self->report->nodes[node];
  for (int i = 0; i < shown->operand_count; i++) {
    const box *from = &self->places[shown->operands[i]];
    if (!from->is_computed && from->band != self->band) return shown->operands[i];
  }
  return -1;
}

/* Adds a node to the band, after those of its operands that no step computes. */
static void admit_with_sources(drawing *self, int node) {
  SF_LIST(int) waiting = {0};
  SF_PUSH(self->arena, waiting, node);
  while (waiting.count) {
    int missing = missing_operand(self, waiting.items[waiting.count - 1]);
    if (missing >= 0)
      SF_PUSH(self->arena, waiting, missing);
    else
      admit(self, waiting.items[--waiting.count]);
  }
}

/* Moves each node down to just above its first reader. */
static void sink_members(drawing *self) {
  int *lowest = SF_NEW(self->arena, int, self->members.count);
  for (int i = 0; i < self->members.count; i++) self->places[self->members.items[i]].row = i;
  for (int i = self->members.count - 1; i >= 0; i--) {
    const sf_report_node *shown = &self->report->nodes[self->members.items[i]];
    box *place = &self->places[self->members.items[i]];
    place->is_slack = !place->is_computed || lowest[i] - 1 > place->depth;
    if (lowest[i]) place->depth = lowest[i] - 1;
    for (int k = 0; k < shown->operand_count; k++) {
      const box *from = &self->places[shown->operands[k]];
      if (from->band == self->band && (!lowest[from->row] || place->depth < lowest[from->row]))
        lowest[from->row] = place->depth;
    }
  }
}

typedef SF_LIST(int) node_list;

static void place_members(drawing *self) {
  node_list *levels = SF_NEW(self->arena, node_list, self->members.count);
  /* The longest chain comes first, so that it runs straight down. */
  for (int slack = 0; slack <= 1; slack++)
    for (int i = 0; i < self->members.count; i++) {
      const box *place = &self->places[self->members.items[i]];
      if (place->is_slack == slack)
        SF_PUSH(self->arena, levels[place->depth], self->members.items[i]);
    }
  for (int depth = 0; depth < self->members.count; depth++)
    for (int i = 0; i < levels[depth].count; i++) {
      box *place = &self->places[levels[depth].items[i]];
      place->x = GUTTER + 12 + i % MOST_COLUMNS * COLUMN_PITCH;
      place->y = self->y;
      place->row = self->row;
      if (i % MOST_COLUMNS < MOST_COLUMNS - 1 && i < levels[depth].count - 1) continue;
      self->y += ROW_PITCH;
      self->row++;
    }
}

/* Cuts between characters of UTF-8. */
static const char *label(sf_arena *arena, const char *text, int most) {
  if (strlen(text) <= (size_t)most) return sf_escaped(arena, text);
  while (most > 1 && (text[most - 1] & 0xc0) == 0x80) most--;
  return sf_escaped(arena, sf_format(arena, "%.*s\xe2\x80\xa6", most - 1, text));
}

/* One that is free or has the same source, or else the one that was left first. */
static int take_lane(drawing *self, const box *from, const box *to) {
  int column = (from->x - GUTTER) / COLUMN_PITCH, count = column ? 3 : MOST_LANES, best = 0;
  lane *lanes = self->lanes[column];
  for (int i = 0; i < count; i++) {
    bool is_fit = lanes[i].end_row <= from->row || lanes[i].source_row == from->row;
    if (is_fit || lanes[i].end_row < lanes[best].end_row) best = i;
    if (is_fit) break;
  }
  lanes[best] = (lane){from->row, to->row};
  return best;
}

static void draw_edge(drawing *self, const box *from, const box *to) {
  int span = to->row - from->row;
  if (span == 1) {
    int x = from->x + BOX_WIDTH / 2, y = from->y + BOX_HEIGHT;
    int end = to->x + BOX_WIDTH / 2 + (from->x - to->x) / 4;
    sf_text_add(&self->boxes, "<path d='M%d %dC%d %d %d %d %d %d'/>", x, y, x, y + 10, end,
                to->y - 12, end, to->y);
    return;
  }
  /* It runs down a lane on the left of its source, and enters from above. */
  int taken = take_lane(self, from, to), x = from->x - LANE_PITCH * (taken + 1);
  sf_text_add(&self->boxes, "<path d='M%d %dH%dV%dH%dV%d'/>", from->x, from->y + BOX_HEIGHT / 2, x,
              to->y - 5 - taken % 3 * 4, to->x + 14 + 8 * taken, to->y);
}

static void draw_node(drawing *self, int node) {
  static const char *const classes[] = {"input", "operator", "output"};
  const sf_report_node *shown = &self->report->nodes[node];
  const box *place = &self->places[node];
  sf_text_add(&self->boxes, "<g class=node>");
  for (int i = 0; i < shown->operand_count; i++)
    if (self->places[shown->operands[i]].band)
      draw_edge(self, &self->places[shown->operands[i]], place);
  sf_text_add(&self->boxes,
              "<g class=%s transform='translate(%d %d)'><title>%s\n%s</title>"
              "<rect width=%d height=%d rx=5 /><text x=7 y=14>%s</text>"
              "<text x=7 y=28 class=type>%s</text></g></g>\n",
              classes[shown->kind], place->x, place->y, sf_escaped(self->arena, shown->text),
              sf_escaped(self->arena, shown->type), BOX_WIDTH, BOX_HEIGHT,
              label(self->arena, shown->name, MOST_LETTERS - 4),
              label(self->arena, shown->type, MOST_LETTERS));
}

static void draw_band(drawing *self, const char *style, const char *title) {
  int top = self->y;
  self->y += BAND_HEAD + 6;
  sink_members(self);
  place_members(self);
  for (int i = 0; i < self->members.count; i++) draw_node(self, self->members.items[i]);
  sf_text_add(&self->bands,
              "<rect class='band %s' x=%d y=%d width=%d height=%d rx=8 />"
              "<text class=title x=%d y=%d>%s</text>",
              style, GUTTER, top, BAND_WIDTH, self->y - top - 6, GUTTER + BAND_WIDTH - 12, top + 18,
              label(self->arena, title, 52));
  self->y += 4;
  self->members.count = 0;
  self->band++;
}

static void draw_step(drawing *self, int program, int position) {
  const sf_report_step *step = &self->report->steps[position];
  for (int i = 0; i < step->node_count; i++) {
    int node = step->nodes[i];
    admit_with_sources(self, node);
    for (int output = self->first_output[node]; output; output = self->next_output[output - 1])
      admit(self, output - 1);
    self->first_output[node] = 0;
  }
  const char *title =
      step->kernel_count ? step->kernels->name : sf_step_title(self->arena, self->report, step);
  sf_text_add(&self->bands, "<a href='#p%ds%d'>", program, position + 1);
  draw_band(self, sf_step_class(step), sf_format(self->arena, "%d. %s", position + 1, title));
  sf_text_add(&self->bands, "</a>\n");
}

static void survey(drawing *self) {
  const sf_report *report = self->report;
  self->places = SF_NEW(self->arena, box, report->node_count);
  self->first_output = SF_NEW(self->arena, int, report->node_count);
  self->next_output = SF_NEW(self->arena, int, report->node_count);
  for (int i = 0; i < report->step_count; i++)
    for (int k = 0; k < report->steps[i].node_count; k++)
      self->places[report->steps[i].nodes[k]].is_computed = true;
  for (int i = report->node_count - 1; i >= 0; i--) {
    if (report->nodes[i].kind != SF_NODE_OUTPUT || !report->nodes[i].operand_count) continue;
    self->next_output[i] = self->first_output[report->nodes[i].operands[0]];
    self->first_output[report->nodes[i].operands[0]] = i + 1;
  }
}

void sf_draw_report(sf_text *out, const sf_report *report, int program) {
  sf_text empty = {.arena = out->arena};
  drawing self = {report, out->arena, empty, empty, .band = 1, .y = 4};
  survey(&self);
  for (int i = 0; i < report->step_count; i++) draw_step(&self, program, i);
  for (int i = 0; i < report->node_count; i++)
    if (report->nodes[i].kind == SF_NODE_OUTPUT && !self.places[i].band)
      admit_with_sources(&self, i);
  if (self.members.count) draw_band(&self, "rest", "without a kernel");
  sf_text_add(
      out, "<svg width=%d height=%d role=img aria-label='The graph, shaded by step'>\n%s%s</svg>\n",
      GUTTER + BAND_WIDTH + 4, self.y, sf_text_string(&self.bands), sf_text_string(&self.boxes));
}
