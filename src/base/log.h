/* log.h: lines on standard error for the topics that SHAPEFUSE_LOG names. */
#ifndef SF_LOG_H
#define SF_LOG_H

#include "base/base.h"
#include "shapefuse/system.h"

/* Evaluates the arguments only if the topic is on. */
#define sf_log(topic, ...) (sf_is_logged(topic) ? sf_log_formatted(topic, __VA_ARGS__) : (void)0)

void sf_log_formatted(sf_log_topic topic, const char *format, ...) SF_PRINTF(2, 3);

#endif
